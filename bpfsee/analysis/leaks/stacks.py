"""Names origins: the allocator function, and then the stack that called it."""

from collections.abc import Iterable, Sequence

from bpfsee.analysis.leaks.records import Origin, StackTable
from bpfsee.binaries.namer import NamedStack
from bpfsee.results.common import Frame


class NamedStacks:
    """Names them all at once, which is much quicker than one by one."""

    def __init__(self, table: StackTable, functions: Sequence[Frame], keys: Iterable[int]) -> None:
        self._functions = functions
        self.by_key = table.namer.name_all(table.walked(set(keys)))

    def of(self, origin: Origin) -> NamedStack:
        frames, is_cut = self.by_key[origin.stack]
        return NamedStack((self._functions[origin.function], *frames), is_cut)
