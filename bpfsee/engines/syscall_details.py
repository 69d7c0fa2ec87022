"""What both engines of `syscalls` ask the running system for a report: what the blocked calls are
waiting on, and the endpoints of sockets that no traced call has shown."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterable, Sequence

from bpfsee.analysis.syscalls.records import NUMBERS, Details, OpenCall, unpack
from bpfsee.analysis.syscalls.roles import as_int, path_use_of
from bpfsee.analysis.syscalls.single_calls import longest
from bpfsee.analysis.syscalls.subjects import Subjects, link_name, resolved
from bpfsee.arch import syscalls as abi
from bpfsee.processes import procfs, sockets
from bpfsee.processes.locks import lock_holder

_AT_FDCWD = -100


class SocketCompleter:
    """Asks about each socket once while the trace runs, and once more at its end."""

    def __init__(self, subjects: Subjects) -> None:
        self._subjects = subjects
        self._asked: set[int] = set()

    def complete(self, pids: Iterable[int], is_running: bool) -> None:
        unsettled = self._subjects.unsettled
        inodes = unsettled.keys() - self._asked if is_running else set(unsettled)
        self._asked = set(unsettled)
        if inodes:
            self._subjects.update_sockets(sockets.look_up({n: unsettled[n] for n in inodes}, pids))


def details_of(calls: Iterable[OpenCall]) -> dict[int, Details]:
    """Returns what /proc says about the longest of the open calls, by TID."""
    details = {}
    for call in longest(calls):
        details[call.tid] = known = Details(procfs.comm(call.tid))
        with contextlib.suppress(OSError, OverflowError):
            details[call.tid] = _look_at(call, known)
    return details


def _look_at(call: OpenCall, known: Details) -> Details:
    syscall, tid = unpack(call.what).syscall, call.tid
    number, *registers = procfs.read(tid, "syscall").split() or [b""]
    if number != b"%d" % syscall.nr or syscall.operation:  # It may have returned meanwhile.
        return known
    arguments = tuple(int(register, 16) for register in registers[:6])
    is_locking = syscall.name.startswith(("flock", "fcntl"))
    holder = lock_holder(call.pid, tid, as_int(arguments[0])) if is_locking else None
    return Details(known.comm, arguments, _paths(tid, syscall, arguments), holder)


def _paths(tid: int, syscall: abi.Syscall, arguments: Sequence[int]) -> tuple[str, ...]:
    use, found = path_use_of(syscall), []
    for at, folder_at in zip(use.paths, use.folders, strict=True):
        if not at or not arguments[at - 1]:
            continue
        text = procfs.read_memory(tid, arguments[at - 1], NUMBERS["MAX_PATH"])
        if use.kind == "OF_SOCKET":
            is_unix = int.from_bytes(text[:2], sys.byteorder) == socket.AF_UNIX
            text = text[2 : as_int(arguments[at])] if is_unix else b""
        if path := os.fsdecode(text.partition(b"\0")[0]):
            fd = as_int(arguments[folder_at - 1]) if folder_at else _AT_FDCWD
            link = f"/proc/{tid}/cwd" if fd == _AT_FDCWD else f"/proc/{tid}/fd/{fd}"
            found.append(resolved("" if path[0] == "/" else link_name(os.readlink(link)), path))
    return tuple(found)
