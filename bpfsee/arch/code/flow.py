"""Who jumps and calls where, across a whole file. One sweep of its instructions finds it."""

import abc
import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.arch.code.code import FileCode
from bpfsee.binaries.elf import RelocationKind
from bpfsee.binaries.tables import view

_TABLES = ("starts", "jumps", "calls", "pointer_calls", "takers", "methods")
_LONGEST_TABLE = 1024  # bytes
_LAST = 0xFFFFFFFF  # of the addresses that the tables can hold

Pairs = Sequence[tuple[int, int]]  # of an address and the instruction that uses it


class FileFlow(abc.ABC):
    @abc.abstractmethod
    def _sweep(self) -> bytes:
        """Returns what `packed_tables` makes."""

    @abc.abstractmethod
    def pointer_returns(self, start: int, end: int) -> list[int]:
        """The return addresses of the calls through pointers between two addresses."""

    @abc.abstractmethod
    def runs_into(self, entry: int) -> int | None:
        """The last instruction of another function, if that runs on into this one."""

    def jumpers(self, low: int, high: int) -> list[int]:
        """The jumps that land from `low` to `high`, directly or through the PLT."""
        return _seconds(self._tables["jumps"], low, high)

    def callers(self, address: int) -> list[int]:
        return _seconds(self._tables["calls"], address, address)

    def pointer_callers(self, start: int = 0, end: int = 1 << 32) -> list[int]:
        calls = self._tables["pointer_calls"]
        return list(calls[(calls >= start) & (calls <= end - 1)].tolist())

    def calls(self) -> NDArray[Any]:
        """Rows of a target and a source, for every call and jump whose target is known."""
        return np.concatenate([self._tables["calls"], self._tables["jumps"]])

    def targets_from(self, start: int, end: int) -> list[int]:
        """What the code between two addresses calls, jumps to or makes pointers of."""
        return _seconds(self._by_source, start, end - 1)

    def takers_of(self, address: int) -> list[int]:
        """The instructions that make a pointer to it."""
        return _seconds(self._tables["takers"], address, address)

    def makes_pointers(self, start: int, end: int) -> bool:
        """To code, anywhere between two addresses."""
        takers = self._tables["takers"][:, 1]
        return bool(((takers >= start) & (takers <= end - 1)).any())

    def in_tables_at(self, offset: int) -> list[int]:
        """The code addresses that stand this far into a table."""
        return _seconds(self._tables["methods"], offset, offset) if offset < _LONGEST_TABLE else []

    @functools.cached_property
    def taken_in_code(self) -> set[int]:
        """The code addresses that instructions make pointers of."""
        return set(self._tables["takers"][:, 0].tolist())

    @functools.cached_property
    def taken_in_data(self) -> set[int]:
        """The code addresses that stand in tables."""
        return set(self._tables["methods"][:, 1].tolist())

    @functools.cached_property
    def _by_source(self) -> NDArray[Any]:
        return _sorted(np.concatenate([self.calls(), self._tables["takers"]])[:, ::-1])

    @functools.cached_property
    def _tables(self) -> dict[str, NDArray[Any]]:
        stream = io.BytesIO(self._sweep())
        return {name: np.load(stream) for name in _TABLES}


def packed_tables(
    code: FileCode,
    starts: Sequence[int],
    jumps: Pairs,
    calls: Pairs,
    pointer_calls: Sequence[int],
    taken: Pairs,
    is_whole: bool = True,
) -> bytes:
    """`starts` are those of all instructions, and `taken` the pointers that they make."""
    stream, pointers = io.BytesIO(), _sorted(taken)
    to_code = pointers[_is_code(code, pointers[:, 0])]
    methods = _methods(code, pointers[:, 0]) if is_whole else _sorted([])
    for table in (starts, _sorted(jumps), _sorted(calls), pointer_calls, to_code, methods):
        np.save(stream, np.asarray(table, np.uint64).astype(np.uint32, order="F"))
    return stream.getvalue()


def _seconds(rows: NDArray[Any], low: int, high: int) -> list[int]:
    """The second column, where the first is from `low` to `high`."""
    first, last = np.searchsorted(
        rows[:, 0], np.array([min(low, _LAST), min(high + 1, _LAST)], np.uint32)
    )
    return list(dict.fromkeys(rows[first:last, 1].tolist()))


def _sorted(pairs: Any) -> NDArray[Any]:
    rows = np.array(pairs, np.uint64).reshape(-1, 2)
    rows = rows[rows[:, 0] < 1 << 32]
    return np.asfortranarray(rows[np.argsort(rows[:, 0], kind="stable")])


def _is_code(code: FileCode, addresses: NDArray[Any]) -> NDArray[Any]:
    is_code = np.zeros(len(addresses), bool)
    for start, size in code.elf.code_sections:
        is_code |= (addresses >= start) & (addresses < start + size)
    return is_code


def _methods(code: FileCode, taken: NDArray[Any]) -> NDArray[Any]:
    """Rows of an offset and the code address that stands there, in a table. A table is taken to
    begin wherever a pointer points."""
    places, values = _data_pointers(code).T
    tables = np.unique(np.concatenate([np.zeros(1, np.uint64), taken, values]))
    offsets = places - tables[np.searchsorted(tables, places, "right") - 1]
    rows = np.column_stack([np.minimum(offsets, _LONGEST_TABLE), values])
    is_method = _is_code(code, values)
    for start, size in filter(None, map(code.elf.section, (".got", ".got.plt"))):
        is_method &= (places < start) | (places >= start + size)
    return _sorted(rows[is_method])


def _data_pointers(code: FileCode) -> NDArray[Any]:
    """Rows of a place and the address that it holds."""
    elf = code.elf
    if code.has_fixed_address:  # no relocation marks them
        parts = [np.zeros((0, 2), np.uint64)]
        for segment in (each for each in elf.segments if each.writable):
            skipped = -segment.vaddr % 8
            words = view(elf.read(segment.vaddr, segment.filesz)[skipped:], "<u8")
            places = np.arange(len(words), dtype=np.uint64) * 8 + np.uint64(segment.vaddr + skipped)
            parts.append(np.column_stack([places, words]))
        return np.concatenate(parts)
    pointers = []
    for place, kind, symbol, addend in elf.relocations:
        if kind == RelocationKind.RELATIVE and addend > 0:
            pointers.append((place, addend))
        elif kind == RelocationKind.ABSOLUTE and symbol:
            pointers += [(place, address) for address in code.exported.get(symbol, ())]
    return np.array(pointers, np.uint64).reshape(-1, 2)
