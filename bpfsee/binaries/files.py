"""Opening files whose names come from a target."""

import contextlib
import ctypes
import errno
import functools
import os
import stat
import struct

from bpfsee.arch import machine
from bpfsee.linux import check, libc, syscall

_RESOLVE_IN_ROOT = 0x10
_RETRIES = 1000
# The files of proc, sysfs, debugfs and tracefs look regular, but a read can act, or block.
_KERNEL_INTERFACES = (0x9FA0, 0x62656572, 0x64626720, 0x74726163)


def system_library(name: str) -> str:
    """The path of one of this machine's own libraries, such as libc.so.6."""
    return os.path.realpath(os.path.join(os.path.dirname(os.path.realpath(machine.LOADER)), name))


def open_regular(path: str, root: int | None = None) -> int:
    """Open a regular file for reading, or raise OSError. Links stay inside the folder `root`.

    Merely opening a FIFO blocks and opening a device acts on it, so the kind is checked first.
    """
    handle = os.open(path, os.O_PATH) if root is None else _locate_in_root(path, root)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode) or _is_kernel_interface(handle):
            raise OSError(errno.EINVAL, "not a regular file", path)
        # Without O_NONBLOCK, the owner could stall us with a lease.
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def _locate_in_root(path: str, root: int) -> int:
    how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
    locate = functools.partial(syscall, "openat2", root, os.fsencode(path), how, len(how))
    for _ in range(_RETRIES):
        # It gives up at a ".." if anything on the machine was renamed or mounted meanwhile.
        with contextlib.suppress(BlockingIOError):
            return locate()
    return locate()


def _is_kernel_interface(handle: int) -> bool:
    statfs = (ctypes.c_long * 16)()
    check(libc.fstatfs(handle, statfs))
    return statfs[0] in _KERNEL_INTERFACES
