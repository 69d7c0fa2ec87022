"""Takes the breakpoints out of a child that was forked from a process with links of its own.

The child inherits them with its parent's memory, and would trap on each, though no link counts its
hits. That makes a short-lived worker several times slower.
"""

import contextlib
import functools
import itertools
import mmap
import os
from collections.abc import Iterable

from bpfsee.arch import registers
from bpfsee.binaries.modules import MappedCode, Module


def remove_breakpoints(pid: int, places: Iterable[tuple[MappedCode, frozenset[int]]]) -> None:
    """Each piece of code comes with the addresses in its file at which it has probes."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for code, addresses in places:
            if _is_never_unloaded(code.module):
                _restore(memory.fileno(), code, addresses)


def _restore(memory: int, code: MappedCode, addresses: frozenset[int]) -> None:
    own, bias = _own_mapping(code.module), code.start - code.vaddr
    for address, offset, length, sites in _pages(code.module, addresses):
        plain = own[offset : offset + length]
        probed = bytearray(plain)
        for site in sites:
            probed[site : site + len(registers.BREAKPOINT)] = registers.BREAKPOINT
        # Nothing is written unless it is known to the byte, since the child may have run execve.
        is_inside = code.start <= bias + address < code.end
        if is_inside and os.pread(memory, length, bias + address) == probed:
            os.pwrite(memory, plain, bias + address)


def _is_never_unloaded(module: Module) -> bool:
    """Only such code is restored. Other code could be replaced between our read and our write."""
    is_system = module.has_c_library or module.is_loader or module.name.startswith("libm.")
    return is_system or module.is_static_program or bool(module.addresses_of("malloc"))


@functools.lru_cache(64)
def _own_mapping(module: Module) -> mmap.mmap:
    """Maps the file here, where it has just the breakpoints that every process must keep."""
    return mmap.mmap(module.elf.fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)


@functools.lru_cache(64)
def _pages(module: Module, addresses: frozenset[int]) -> list[tuple[int, int, int, list[int]]]:
    """For the probed part of each page: its address, offset and length, and the probes in it."""
    pages = []
    for _, group in itertools.groupby(sorted(addresses), lambda at: at // mmap.PAGESIZE):
        sites = list(group)
        length = sites[-1] - sites[0] + len(registers.BREAKPOINT)
        if (offset := module.elf.file_offset(sites[0])) is not None:
            pages.append((sites[0], offset, length, [at - sites[0] for at in sites]))
    return pages
