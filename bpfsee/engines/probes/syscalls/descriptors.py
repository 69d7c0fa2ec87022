"""The rows of `--by fd`, under the names that bpf/descriptor_names.h sends."""

import enum
import os
import socket
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.owners import Owner, Owners
from bpfsee.engines.probes.collector import Trace
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.kernel.shared import macros
from bpfsee.engines.probes.syscalls import sockets
from bpfsee.engines.probes.syscalls.roles import Kind
from bpfsee.engines.probes.syscalls.sockets import Socket
from bpfsee.engines.probes.tally import Tally
from bpfsee.results.common import Gap
from bpfsee.results.syscalls import DescriptorRow, SyscallsResult

MAX_PASSING = 40_000  # names for sockets and pipes; a client's connection takes two
_OTHER, _OTHER_NAME = 1, "(other)"
_UNIX_PATH_SPACE = 112
_HEAD = struct.Struct("=QQIIII16s16sHHHHHH4x")  # `struct name_head`


class Form(enum.IntEnum):
    PATH = 0
    SOCKET = 1
    OTHER = 2  # a pipe, an eventfd and the like


def descriptor_defines() -> dict[str, int]:
    return {
        **macros("FORM", Form),
        **macros("KIND", Kind),
        "OTHER_DESCRIPTORS": _OTHER,
        "MAX_PASSING": MAX_PASSING,
        "ANY_PORT": sockets.ANY_PORT,
    }


class Descriptors:
    def __init__(self, trace: Trace, owners: Owners) -> None:
        program = trace.program
        assert program["name_layout"].value.itemsize == _HEAD.size
        self._trace = trace
        self._tallies = [
            Tally(program[name], trace.images, owners) for name in ("traffic", "other_traffic")
        ]
        self._names: dict[int, str | int] = {}  # or the inode of a socket that isn't settled
        self._settled: dict[int, Socket] = {}  # by inode
        self._latest: dict[int, Socket] = {}  # of the others
        self._asked: set[int] = set()
        program.read_ring("names", self._receive)

    def retire(self, images: list[Image]) -> None:
        for tally in self._tallies:
            tally.retire(images)

    def add_to(self, result: SyscallsResult, records: NDArray[Any], is_timed: bool) -> None:
        """`records` has the calls that haven't returned."""
        named, other = self._tallies
        counted = [*named.rows(), *other.rows(), *named.rows_of(*self._blocked(records))]
        self._trace.program.consume()
        self._complete_sockets()
        rows: dict[tuple[Owner, str], DescriptorRow] = {}
        for owner, (_, key), counters in counted:
            name = self._name(key)
            if (row := rows.get((owner, name))) is None:
                row = rows[owner, name] = DescriptorRow(name=name, pid=owner.pid, comm=owner.comm)
            row.calls += counters["calls"]
            row.reads += counters["reads"]
            row.writes += counters["writes"]
            row.read_bytes += counters["read_bytes"]
            row.written_bytes += counters["written_bytes"]
            row.total_ns = (row.total_ns or 0) + counters["ns"] if is_timed else None
        result.descriptors = sorted(rows.values(), key=lambda row: (-row.calls, row.name))
        self._add_remarks(result)

    def _add_remarks(self, result: SyscallsResult) -> None:
        if calls := sum(row.calls for row in result.descriptors if row.name == _OTHER_NAME):
            cause = f"calls are listed under {_OTHER_NAME}, as there was no room for more names"
            result.gaps.append(Gap(cause, calls, "Raise --max-rows."))
            result.complete = False
        if self._trace.program["naming"].share()["merged"][0]:
            result.notes.append(
                "There were so many sockets and pipes that the later ones share rows,"
                " with * for the inode or the client's port."
            )
        if any(row.name.startswith(("io_uring_enter", "io_submit")) for row in result.syscalls):
            cause = "I/O through io_uring or io_submit is not in the files' and sockets' figures"
            result.gaps.append(Gap(cause, 1, "It takes no system call of its own."))
            result.complete = False

    def _blocked(self, records: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        table = self._trace.program["traffic"]
        which, place = np.nonzero(records["descriptors"])
        keys, values = np.zeros(len(which), table.key), np.zeros(len(which), table.value)
        keys["image"] = records["key"]["image"][which]
        keys["descriptor"] = records["descriptors"][which, place]
        values["calls"], values["ns"] = 1, records["total"]["ns"][which]
        return keys, values

    def _name(self, key: int) -> str:
        """What a socket did before it was connected counts under its full name."""
        name = self._names.get(key, _OTHER_NAME)
        return name if isinstance(name, str) else str(self._settled.get(name) or self._latest[name])

    def _complete_sockets(self) -> None:
        if not self._trace.is_running:
            self._asked.clear()
        unsettled = {inode: self._latest[inode] for inode in self._latest.keys() - self._asked}
        self._asked |= unsettled.keys()
        if unsettled:
            for found in sockets.look_up(unsettled, [image.pid for image in self._trace.images]):
                self._remember(found)

    def _remember(self, seen: Socket) -> None:
        if seen.is_settled:
            self._settled.setdefault(seen.inode, seen)
            self._latest.pop(seen.inode, None)
        elif seen.inode and seen.inode not in self._settled:
            self._latest[seen.inode] = seen

    def _receive(self, record: bytes) -> None:
        key, inode, form, length, peer_length, is_cut, *endpoints = _HEAD.unpack_from(record)
        text = record[_HEAD.size :]
        if form == Form.SOCKET:
            paths = text[:length], text[_UNIX_PATH_SPACE:][:peer_length]
            seen = _socket(inode, paths, *endpoints)
            self._names[key] = str(seen) if seen.is_settled or not inode else inode
            self._remember(seen)
        elif form == Form.PATH:
            components = text.split(b"\0")[-2::-1]
            self._names[key] = "…" * is_cut + os.fsdecode(b"/" + b"/".join(components))
        else:
            self._names[key] = _pathless_name(inode, *os.fsdecode(text).split("\0")[:2])


def _pathless_name(inode: int, file_system: str, label: str) -> str:
    """Much as /proc/PID/fd has it."""
    if file_system == "anon_inodefs":
        return f"anon_inode:{label}"
    if label.strip("/"):
        return label
    return f"{'pipe' if file_system == 'pipefs' else file_system}:[{inode or '*'}]"


def _socket(
    inode: int,
    paths: tuple[bytes, bytes],
    address: bytes,
    peer_address: bytes,
    port: int,
    peer_port: int,
    family: int,
    type_: int,
    protocol: int,
    is_listening: int,
) -> Socket:
    if size := {socket.AF_INET.value: 4, socket.AF_INET6.value: 16}.get(family):
        own, peer = (socket.inet_ntop(family, raw[:size]) for raw in (address, peer_address))
    else:
        own, peer = map(sockets.unix_address, paths)
    return Socket(inode, family, type_, protocol, own, port, peer, peer_port, bool(is_listening))
