"""Finds out who holds the file lock that a process waits for."""

import contextlib
import os
from pathlib import Path

from bpfsee.processes import procfs


def lock_holder(pid: int, tid: int, fd: int) -> str | None:
    """Returns a name such as "backup (4242)", or None, for a thread that waits to lock `fd`."""
    with contextlib.suppress(OSError):
        path = os.readlink(f"/proc/{tid}/fd/{fd}")
        inode = procfs.inode_of(tid, fd) or 0
        holders = blocking_locks(Path("/proc/locks").read_text(), pid, inode)
        if holders and procfs.live_thread(holders[0]):
            return _describe(holders[0])
        # A lock can belong to an open file, and outlive the process that took it. Inside a PID
        # namespace, /proc/locks then leaves it out.
        for other in procfs.processes():
            if other != pid and _has_lock(other, path):
                return _describe(other)
    return None


def blocking_locks(table: str, pid: int, inode: int) -> list[int]:
    """Reads /proc/locks, where each lock is followed by those who wait for it. Returns the PIDs of
    the locks that `pid` waits for. A lock of an open file has -1 for a PID."""
    holder, found = 0, []
    for line in table.splitlines():
        *_, owner, file, _, _ = line.split()
        if "->" not in line:
            holder = int(owner)
        elif int(owner) in (pid, -1) and file.endswith(f":{inode}"):
            found.append(holder)
    return found


def _has_lock(pid: int, path: str) -> bool:
    with contextlib.suppress(OSError):
        descriptors = (fd for fd, link in procfs.open_files(pid).items() if link == path)
        return any(b"\nlock:" in procfs.read(pid, f"fdinfo/{fd}") for fd in descriptors)
    return False


def _describe(pid: int) -> str:
    return f"{procfs.comm(pid)} ({pid})"
