"""Pauses each execve in a command's mount namespace, so that a static program can be hooked.

The kernel lets them all go on if bpfsee dies.
"""

import contextlib
import ctypes
import os
import re
import struct
from collections.abc import Iterator

from bpfsee.linux import check, libc
from bpfsee.processes import procfs

_CLOEXEC, _NONBLOCK, _CLASS_CONTENT, _UNLIMITED_QUEUE, _REPORT_TID = 1, 2, 4, 0x10, 0x100
_MARK_ADD, _MARK_MOUNT, _AT_FDCWD = 1, 0x10, -100
_OPEN_EXEC_PERM, _ALLOW = 0x40000, 1
_EVENT = struct.Struct("=16xii")
# Merely looking at a remote or automatic mount can hang, or mount it.
_LOCAL = re.compile(rb"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|overlay|tmpfs|rootfs|squashfs|erofs")


class ExecWatch:
    """Raises OSError where the kernel has no fanotify permission events."""

    def __init__(self, pid: int) -> None:
        flags = _CLOEXEC | _NONBLOCK | _CLASS_CONTENT | _UNLIMITED_QUEUE | _REPORT_TID
        self.fd = check(libc.fanotify_init(flags, os.O_RDONLY | os.O_CLOEXEC))
        for line in procfs.read(pid, "mounts").splitlines():
            _, folder, kind, *_ = line.split()
            if _LOCAL.fullmatch(kind):
                path = b"/proc/%d/root%s" % (pid, folder.decode("unicode_escape").encode("latin-1"))
                mask = ctypes.c_uint64(_OPEN_EXEC_PERM)
                libc.fanotify_mark(self.fd, _MARK_ADD | _MARK_MOUNT, mask, _AT_FDCWD, path)

    def waiting(self) -> Iterator[tuple[int, int]]:
        """A thread, and the file that it is about to run. It goes on at the next step."""
        while True:
            try:
                file, tid = _EVENT.unpack(os.read(self.fd, _EVENT.size))
            except BlockingIOError:
                return
            try:
                yield tid, file
            finally:
                with contextlib.suppress(FileNotFoundError):  # it was killed meanwhile
                    os.write(self.fd, struct.pack("iI", file, _ALLOW))
                os.close(file)
