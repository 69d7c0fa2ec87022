"""Names origins: the allocator function, and then the stack that called it."""

import re
from collections.abc import Iterable, Sequence

import msgspec

from bpfsee.analysis.leaks.records import Origin, StackTable
from bpfsee.binaries.address_space import Place
from bpfsee.binaries.modules import Module
from bpfsee.binaries.namer import NamedStack
from bpfsee.binaries.names import demangle
from bpfsee.results.common import Frame

_OPERATOR = re.compile(r"_Z(?:n[wa]m|d[la]Pv)")
_C_FUNCTION = re.compile(r"free|[cmv]alloc|realloc(?:array)?|aligned_alloc|(?:posix_)?memalign")
_MOST_FRAMES_IN_OPERATOR = 3


class NamedStacks:
    """Names them all at once, which is much quicker than one by one."""

    def __init__(self, table: StackTable, functions: Sequence[Frame], keys: Iterable[int]) -> None:
        self._functions = functions
        self._walked = table.walked(set(keys))
        self.by_key = table.namer.name_all(self._walked)

    def of(self, origin: Origin) -> NamedStack:
        frames, is_cut = self.by_key[origin.stack]
        return NamedStack((self._functions[origin.function], *frames), is_cut)

    def as_called(self, origin: Origin) -> NamedStack:
        """The same, with the C++ operator that the program called, if that left no frame."""
        frames, is_cut = self.of(origin)
        name = called_function(self._walked[origin.stack].places) or ""
        top = [frame.symbol or "" for frame in frames[: _MOST_FRAMES_IN_OPERATOR + 1]]
        if not _OPERATOR.match(name) or name in top:
            return NamedStack(frames, is_cut)
        depth = max((at for at, symbol in enumerate(top) if _OPERATOR.match(symbol)), default=None)
        called = Frame(demangle(name), symbol=name)
        if depth is None:
            return NamedStack((called, *frames[1:]), is_cut)
        called = msgspec.structs.replace(frames[depth], function=called.function, symbol=name)
        return NamedStack((*frames[:depth], called, *frames[depth + 1 :]), is_cut)


def called_function(places: Sequence[Place]) -> str | None:
    """Gives the symbol by which a program came to an allocator function, if that can be known.

    `new[]` jumps to `new`, and `delete` to `free`, so only the calling instruction tells.
    """
    called = [
        module.plans.name_called_at(address) if isinstance(module, Module) else None
        for module, address in places[:_MOST_FRAMES_IN_OPERATOR]
    ]
    if operators := [name for name in called if name and _OPERATOR.match(name)]:
        return operators[-1]
    return called[0] if called and called[0] and _C_FUNCTION.fullmatch(called[0]) else None
