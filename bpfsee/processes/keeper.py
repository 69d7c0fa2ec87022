"""Keeps a process's address space after its death, so that a crash can still be scanned.

Nothing can hold a process that a signal is killing, short of ptrace for its whole life. But
process_vm_readv holds the address space while it runs, and we can stall it: it copies to a page
of ours whose fault, by userfaultfd, is never answered. The process itself feels nothing.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import select
import struct
from concurrent.futures import Executor

from bpfsee.linux import libc, syscall

_UFFDIO_API, _API_VERSION = 0xC018AA3F, 0xAA
_UFFDIO_REGISTER, _MODE_MISSING = 0xC020AA00, 1
_UFFDIO_UNREGISTER = 0x8010AA01
_LONGEST_START_MS = 1000


class MemoryKeeper:
    """`address` is any readable one of the process. Raises OSError if it can't be kept.
    It takes one of the `threads` until its release."""

    def __init__(self, tid: int, address: int, threads: Executor) -> None:
        with contextlib.ExitStack() as undo:
            page = undo.enter_context(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
            page.madvise(mmap.MADV_DONTFORK)
            start = ctypes.addressof(ctypes.c_char.from_buffer(page))
            faults = syscall("userfaultfd", os.O_CLOEXEC | os.O_NONBLOCK)
            undo.callback(os.close, faults)
            fcntl.ioctl(faults, _UFFDIO_API, struct.pack("3Q", _API_VERSION, 0, 0))
            span = struct.pack("2Q", start, mmap.PAGESIZE)
            fcntl.ioctl(faults, _UFFDIO_REGISTER, span + struct.pack("2Q", _MODE_MISSING, 0))
            ended = os.eventfd(0, os.EFD_CLOEXEC)
            undo.callback(os.close, ended)

            undo.callback(threads.submit(_read, tid, address, start, ended).result)
            undo.callback(fcntl.ioctl, faults, _UFFDIO_UNREGISTER, span)
            news = select.poll()
            news.register(faults, select.POLLIN)
            news.register(ended, select.POLLIN)
            if [fd for fd, _ in news.poll(_LONGEST_START_MS)] != [faults]:
                raise ProcessLookupError(f"can't read the memory of process {tid}")
            self.release = undo.pop_all().close


def copy_from(tid: int, address: int, ours: int, size: int) -> int:
    """To an address of ours. Gives how many bytes came."""
    to, from_ = struct.pack("2Q", ours, size), struct.pack("2Q", address, size)
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return max(int(libc.process_vm_readv(tid, to, one, from_, one, no_flags)), 0)


def _read(tid: int, address: int, page: int, ended: int) -> None:
    copy_from(tid, address, page, 1)
    os.eventfd_write(ended, 1)
