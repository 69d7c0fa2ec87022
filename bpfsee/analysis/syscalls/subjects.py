"""The names of the files, sockets and paths that records refer to by key."""

import ctypes
import os
import socket
from collections.abc import Iterable
from typing import Any, NamedTuple

from bpfsee.analysis.syscalls.records import NUMBERS, STRUCTS
from bpfsee.processes.mappings import DELETED
from bpfsee.processes.sockets import Socket, unix_address

OTHER, UNREADABLE = "(other)", "(unreadable)"

_HEAD = STRUCTS["name_head"]


class _Relative(NamedTuple):
    folder: int
    path: str


class Subjects:
    def __init__(self) -> None:
        # A number in place of a name is the inode of a socket that isn't settled.
        self._names: dict[int, str | int | _Relative] = {NUMBERS["UNREADABLE_SUBJECT"]: UNREADABLE}
        self._settled: dict[int, Socket] = {}  # by inode
        self.unsettled: dict[int, Socket] = {}  # the latest that is known of each, by inode

    def receive(self, record: bytes) -> None:
        """Takes a `struct name_head` and its text."""
        head, text = _HEAD.from_buffer_copy(record), record[ctypes.sizeof(_HEAD) :]
        name: str | int | _Relative
        if head.form == NUMBERS["FORM_SOCKET"]:
            seen = _socket(head, text)
            name = str(seen) if seen.is_settled or not head.inode else head.inode
            self.update_sockets([seen])
        elif head.form == NUMBERS["FORM_COMPONENTS"]:
            name = "…" * head.is_cut + os.fsdecode(b"/" + b"/".join(text.split(b"\0")[-2::-1]))
        elif head.form == NUMBERS["FORM_PATH"]:
            name = _Relative(head.folder, os.fsdecode(text))
        elif head.form == NUMBERS["FORM_LINK"]:
            name = link_name(os.fsdecode(text))
        else:
            name = _pathless_name(head.inode, *os.fsdecode(text).split("\0")[:2])
        self._names[head.key] = name

    def update_sockets(self, sockets: Iterable[Socket]) -> None:
        for seen in sockets:
            if seen.is_settled:
                self._settled.setdefault(seen.inode, seen)
                self.unsettled.pop(seen.inode, None)
            elif seen.inode and seen.inode not in self._settled:
                self.unsettled[seen.inode] = seen

    def name(self, key: int) -> str:
        """A socket has its full name here, also under a key from before it was connected."""
        name = self._names.get(key, OTHER)
        if isinstance(name, _Relative):
            folder = self._names.get(name.folder, OTHER) if name.folder else ""
            if folder in (OTHER, UNREADABLE):
                return str(folder)
            return resolved(folder if isinstance(folder, str) else "", name.path)
        if isinstance(name, int):
            return str(self._settled.get(name) or self.unsettled[name])
        return name


def resolved(folder: str, path: str) -> str:
    """Joins a path to the folder that it is relative to, without following any link.

    The folder has no links in it, so a leading `..` can be taken out. A later one may come after
    a link, and stays.
    """
    if not path:
        return '""'
    if path.startswith("/"):
        folder = "/"
    parts = [part for part in path.split("/") if part not in ("", ".")]
    while parts[:1] == [".."] and folder.startswith("/"):
        folder, parts = os.path.dirname(folder), parts[1:]
    return os.path.join(folder, *parts) or "."


def link_name(target: str) -> str:
    """Spells the target of a link in /proc as the names from the kernel side are spelled."""
    name = target.removesuffix(DELETED)
    return name[1:] if name != target and name.startswith("/memfd:") else name


def _pathless_name(inode: int, file_system: str, label: str) -> str:
    """Much as /proc/PID/fd has it."""
    if file_system == "anon_inodefs":
        return f"anon_inode:{label}"
    if label.strip("/"):
        return label
    return f"{'pipe' if file_system == 'pipefs' else file_system}:[{inode or '*'}]"


def _socket(head: Any, text: bytes) -> Socket:
    ends = head.endpoints
    if size := {socket.AF_INET.value: 4, socket.AF_INET6.value: 16}.get(ends.family):
        addresses = bytes(ends.address), bytes(ends.peer_address)
        own, peer = (socket.inet_ntop(ends.family, raw[:size]) for raw in addresses)
    else:
        own = unix_address(text[: head.length])
        peer = unix_address(text[NUMBERS["UNIX_PATH_SPACE"] :][: head.peer_length])
    kind = ends.family, ends.type, ends.protocol
    return Socket(head.inode, *kind, own, ends.port, peer, ends.peer_port, bool(ends.is_listening))
