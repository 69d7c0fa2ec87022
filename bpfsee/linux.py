"""The C library and system calls that Python doesn't wrap."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long


def check(result: int, filename: str | None = None) -> int:
    """Pass a libc function's result on, or raise errno as an OSError if it is -1."""
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), filename)
    return result


def syscall(number: int, *arguments: object) -> int:
    # ctypes would cut a plain int, such as an address, down to 32 bits.
    widened = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    return check(libc.syscall(ctypes.c_long(number), *widened))
