"""Names for sockets, from what the kernel side saw at a call, and from sock_diag."""

import contextlib
import os
import socket
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from bpfsee.layouts import read_layouts
from bpfsee.linux import check, libc
from bpfsee.processes import procfs

_CLONE_NEWNET = 0x40000000
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmp", 132: "sctp", 136: "udplite", 262: "mptcp"}
_LISTENING = 10


@dataclass(frozen=True, slots=True)
class Socket:
    inode: int
    family: int
    type: int
    protocol: int
    address: str = ""
    port: int = 0
    peer_address: str = ""
    peer_port: int = 0
    is_listening: bool = False

    @property
    def is_settled(self) -> bool:
        """Whether it has the endpoints that it will be known by."""
        if self.family == socket.AF_UNIX:
            return bool(self.address or self.peer_address)
        if self.family not in _INTERNET or self.is_listening or self.peer_port:
            return True
        return self.type == socket.SOCK_RAW or (self.type != socket.SOCK_STREAM and self.port > 0)

    def __str__(self) -> str:
        inode = f":[{self.inode or '*'}]"
        if self.family == socket.AF_UNIX:
            own = f"unix {self.address}" if self.address else f"unix{inode}"
            peer = self.peer_address
        elif self.family in _INTERNET:
            is_raw = self.type == socket.SOCK_RAW
            kind = "raw" if is_raw else _PROTOCOLS.get(self.protocol, f"ip-{self.protocol}")
            is_bound = self.port and not is_raw
            own = f"{kind} {self._endpoint(self.address, self.port)}" if is_bound else kind + inode
            peer = self._endpoint(self.peer_address, self.peer_port) if self.peer_port else ""
        else:
            families = {each.value: each.name[3:].lower() for each in socket.AddressFamily}
            return families.get(self.family, "socket") + inode
        return f"{own} (listening)" if self.is_listening else f"{own} -> {peer}" if peer else own

    def _endpoint(self, address: str, port: int) -> str:
        address = address.removeprefix("::ffff:") if "." in address else address
        any_port = read_layouts("shim", "syscalls/records.h").numbers["ANY_PORT"]
        shown = "*" if port == any_port and not self.inode else port
        return f"[{address}]:{shown}" if ":" in address else f"{address}:{shown}"


def unix_address(raw: bytes) -> str:
    """An abstract one is written as `ss` does."""
    is_abstract = raw.startswith(b"\0")
    return os.fsdecode(raw.replace(b"\0", b"@") if is_abstract else raw.partition(b"\0")[0])


def look_up(unsettled: dict[int, Socket], pids: Iterable[int]) -> Iterator[Socket]:
    """The present endpoints of those that the processes still have open, by inode."""
    by_namespace: dict[int, tuple[int, dict[int, Socket]]] = {}
    links = {f"socket:[{inode}]": each for inode, each in unsettled.items()}
    for pid in pids:
        with contextlib.suppress(OSError):  # it has just gone
            namespace = os.stat(f"/proc/{pid}/ns/net").st_ino
            for link in procfs.open_files(pid).values():
                if each := links.get(link):
                    by_namespace.setdefault(namespace, (pid, {}))[1][each.inode] = each
    for pid, wanted in by_namespace.values():
        # A thread of its own, as it stays in that namespace.
        with ThreadPoolExecutor(1) as thread, contextlib.suppress(OSError):
            yield from thread.submit(_ask, pid, wanted).result()


def _ask(pid: int, wanted: dict[int, Socket]) -> list[Socket]:
    from pyroute2.netlink.diag import DiagSocket  # takes 0.1 s

    if not os.path.samefile(f"/proc/{pid}/ns/net", "/proc/thread-self/ns/net"):
        with open(f"/proc/{pid}/ns/net", "rb") as namespace:
            check(libc.setns(namespace.fileno(), _CLONE_NEWNET))
    found: list[Socket] = []
    with DiagSocket() as diag:
        for family, protocol in {(each.family, each.protocol) for each in wanted.values()}:
            if family == socket.AF_UNIX:
                found += _unix_sockets(diag.get_sock_stats(family), wanted)
            elif protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
                found += _internet_sockets(diag.get_sock_stats(family, protocol=protocol), wanted)
    return found


def _unix_sockets(answers: Collection[Any], wanted: dict[int, Socket]) -> Iterator[Socket]:
    names = {each.get("udiag_ino"): _unix_name(each) for each in answers}
    for answer in answers:
        if known := wanted.get(answer.get("udiag_ino")):
            peer = answer.get_attr("UNIX_DIAG_PEER")
            yield replace(
                known,
                address=names[known.inode],
                peer_address=names.get(peer) or f"unix:[{peer}]" if peer else "",
                is_listening=answer["udiag_state"] == _LISTENING,
            )


def _unix_name(answer: Any) -> str:
    """pyroute2 strips the NUL that marks an abstract name, but only a path has a file."""
    name = answer.get_attr("UNIX_DIAG_NAME")
    if name is None:
        return ""
    is_abstract = answer.get_attr("UNIX_DIAG_VFS") is None
    return unix_address(b"\0" * is_abstract + os.fsencode(name))


def _internet_sockets(answers: Collection[Any], wanted: dict[int, Socket]) -> Iterator[Socket]:
    for answer in answers:
        if known := wanted.get(answer.get("idiag_inode")):
            yield replace(
                known,
                address=answer["idiag_src"],
                port=answer["idiag_sport"],
                peer_address=answer["idiag_dst"],
                peer_port=answer["idiag_dport"],
                is_listening=answer["idiag_state"] == _LISTENING,
            )
