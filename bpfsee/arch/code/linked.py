"""Finds the C library inside a static program, where nothing marks it."""

import itertools

from bpfsee.arch.code.code import FileCode
from bpfsee.arch.code.flow import FileFlow

_RESERVED = ("__", "_IO_", "_dl_", "_nl_")
_PRELUDE = ("_start", "_start_c", "_dl_relocate_static_pie", "frame_dummy")
# From GCC 13 on, they free the unwinder's tables at exit.
_LIBGCC_DESTRUCTORS = ("btree_destroy", "btree_release_tree_recursively")
_MOST_LEADING_HELPERS = 32


def library_start(code: FileCode, flow: FileFlow, names: frozenset[str]) -> int | None:
    """It is linked last: it is the run at the end of the code in which its names prevail, and the
    helpers just before that which it refers to."""
    weights: dict[int, int] = {}
    for name, address, _, _ in code.elf.symbols:
        weight = 3 if name in names else 0 if name.startswith(_RESERVED) else -1
        weights[address] = max(weight, weights.get(address, -1))
    addresses = sorted(weights, reverse=True)
    scores = list(itertools.accumulate(weights[address] for address in addresses))
    if not scores or max(scores) <= 0:
        return None
    first = scores.index(max(scores))
    # In a small program, so many unexported helpers follow this one that the score misses it.
    for each in code.elf.symbols:
        if each.name == "__libc_start_main":
            first = max(first, addresses.index(each.address))
    start = addresses[first]
    # The library refers to the start-up code too, which is linked ahead of the program.
    prelude = max(
        (s.address for s in code.elf.symbols if s.name in _PRELUDE and s.address < start), default=0
    )
    for address in addresses[first + 1 : first + 1 + _MOST_LEADING_HELPERS]:
        if address <= prelude:
            break
        users = flow.callers(address) + flow.jumpers(address, address) + flow.takers_of(address)
        # The library does call a program's own malloc.
        if weights[address] < 3 and any(user >= start for user in users):
            start = address
    return start


def strays(code: FileCode, names: frozenset[str], start: int) -> list[tuple[int, int]]:
    """The library's cold parts and start-up code, which the linker puts ahead of the program."""
    symbols = code.elf.symbols
    own = {each.name for each in symbols if each.address >= start}
    own -= {each.name for each in symbols if code.elf.entry <= each.address < start}
    return sorted(
        {
            (address, address + size)
            for name, address, size, _ in symbols
            if address < min(code.elf.entry, start)
            and (
                (stem := name.removesuffix(".cold")) in names
                or stem in own
                or stem in _LIBGCC_DESTRUCTORS
                or name.startswith(_RESERVED)
            )
        }
    )
