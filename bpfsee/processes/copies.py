"""Gives a launched command private copies of the C library's files.

A probe belongs to a file, not to a process. On a copy that only the command's mount namespace
sees, one link serves all its descendants, from their first instruction, and nobody else.
"""

import contextlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor

from bpfsee.linux import check, libc

SYSTEM_LOADER = "/lib64/ld-linux-x86-64.so.2"

_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
_MS_BIND, _MS_READ_ONLY_REMOUNT, _MNT_DETACH = 0x1000, 0x21, 2
_WORKBENCH = "/dev"  # any folder would do: it is covered only before the command starts


def system_library(name: str) -> str:
    return os.path.realpath(os.path.join(os.path.dirname(os.path.realpath(SYSTEM_LOADER)), name))


def mount_copies(pid: int, paths: list[str]) -> dict[str, int]:
    """Covers each file with its copy, for `pid`. Gives a descriptor of each copy that was made."""
    # A thread of its own, as entering the namespace can't be undone.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_mount_copies, pid, paths).result()


def _mount_copies(pid: int, paths: list[str]) -> dict[str, int]:
    copies: dict[str, int] = {}
    with contextlib.suppress(OSError):  # without a copy, each process gets links of its own
        _enter_mounts_of(pid)
        check(libc.mount(b"bpfsee", _WORKBENCH.encode(), b"tmpfs", 0, b"mode=0755"))
        try:
            for number, path in enumerate(filter(os.path.isfile, paths)):
                copy = f"{_WORKBENCH}/{number}"
                _copy(path, copy)
                check(libc.mount(copy.encode(), os.fsencode(path), None, _MS_BIND, None))
                copies[path] = os.open(path, os.O_RDONLY)
            # A write would change the copy alone, and be lost.
            check(libc.mount(None, _WORKBENCH.encode(), None, _MS_READ_ONLY_REMOUNT, None))
        finally:
            check(libc.umount2(_WORKBENCH.encode(), _MNT_DETACH))
    return copies


def _enter_mounts_of(pid: int) -> None:
    with contextlib.ExitStack() as descriptors:
        namespace, root = (
            os.open(f"/proc/{pid}/{name}", os.O_RDONLY) for name in ("ns/mnt", "root")
        )
        descriptors.callback(os.close, namespace)
        descriptors.callback(os.close, root)
        check(libc.unshare(_CLONE_FS))
        check(libc.setns(namespace, _CLONE_NEWNS))
        os.fchdir(root)  # it may be in a chroot
        os.chroot(".")


def _copy(path: str, copy: str) -> None:
    with open(path, "rb") as original, open(copy, "xb") as new:
        status = os.fstat(original.fileno())
        new.write(original.read())
    os.chown(copy, status.st_uid, status.st_gid)
    os.chmod(copy, stat.S_IMODE(status.st_mode))
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
