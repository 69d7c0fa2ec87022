"""The way into libelf and libdw."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from bpfsee.errors import BpfseeError

POINTER = ctypes.c_void_p
_EV_CURRENT = 1
_ELF_C_READ = 1  # with pread: a mapped file that shrinks would raise SIGBUS


@functools.cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of either library. One that is given no argument types is called faster."""
    bound = _library("libdw.so.1" if name.startswith("dwarf_") else "libelf.so.1")[name]
    bound.restype = result
    if arguments:
        bound.argtypes = arguments
    return bound


@functools.cache
def _library(soname: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(soname)
    except OSError as error:
        raise BpfseeError(
            f"can't load {soname} ({error}). Install elfutils' libraries: libdw1 on Debian."
        ) from None


@contextlib.contextmanager
def elf_handle(fd: int) -> Iterator[ctypes.c_void_p]:
    """libelf's view of a file. Both libraries take a null handle, and then fail."""
    function("elf_version", ctypes.c_uint)(_EV_CURRENT)
    handle = POINTER(function("elf_begin", POINTER)(fd, _ELF_C_READ, None))
    try:
        yield handle
    finally:
        function("elf_end", ctypes.c_int)(handle)
