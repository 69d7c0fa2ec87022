"""Who jumps and calls where, across a whole file. One sweep finds it, and is cached."""

import functools
import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from iced_x86 import FlowControl, Instruction, Mnemonic
from numpy.typing import NDArray

from bpfsee.arch.x86_64.code.code import Code
from bpfsee.arch.x86_64.code.instructions import CALLS, JUMPS, falls_through, is_padding
from bpfsee.binaries.elf import RelocationKind
from bpfsee.binaries.tables import view

_TABLES = ("starts", "jumps", "calls", "pointer_calls", "takers", "methods")
_LONGEST_TABLE = 1024  # bytes
_MOST_NEAR_STRETCHES = 20_000
_LAST = 0xFFFFFFFF  # of the addresses that the tables can hold


class Flow:
    def __init__(self, code: Code, around: int | None = None) -> None:
        """With `around`, it knows only that function, and the code that it can jump to."""
        self._code, self._around = code, around

    def jumps_into(self, low: int, high: int) -> list[Instruction]:
        """The jumps that land from `low` to `high`, directly or through the PLT."""
        return self._sources("jumps", low, high)

    def calls_to(self, address: int) -> list[Instruction]:
        return self._sources("calls", address, address)

    def calls(self) -> NDArray[Any]:
        """Rows of a target and a source, for every call and jump whose target is known."""
        return np.concatenate([self._tables["calls"], self._tables["jumps"]])

    def targets_from(self, start: int, end: int) -> list[int]:
        """What the code between two addresses calls, jumps to or makes pointers of."""
        return _seconds(self._by_source, start, end - 1)

    def before(self, address: int) -> Instruction | None:
        previous = self._last_before(address)
        return previous if previous is not None and previous.next_ip == address else None

    def _last_before(self, address: int) -> Instruction | None:
        starts = self._tables["starts"]
        index = int(np.searchsorted(starts, np.uint32(address & 0xFFFFFFFF))) - 1
        return self._code.at(int(starts[index])) if index >= 0 else None

    def is_instruction(self, address: int) -> bool:
        """A probe anywhere else would corrupt the program. Symbols, section headers and unwind
        tables can be damaged in a file that still runs, so no one of them is taken at its word."""
        code, starts = self._code, self._tables["starts"]
        index = int(np.searchsorted(starts, np.uint32(address & 0xFFFFFFFF)))
        if index == len(starts) or int(starts[index]) != address or not code.is_executable(address):
            return False
        # The sweep began afresh at its function, which may be said to start inside an instruction.
        start, _ = code.function_at(address) or (address, 0)
        previous = self._last_before(start)
        return previous is None or previous.next_ip <= start or self.is_vouched_for(start)

    def is_vouched_for(self, entry: int) -> bool:
        """Whether a function surely begins there."""
        is_used = entry in self.taken_in_code or bool(self.calls_to(entry))
        return is_used or entry in self._code.sure_entries

    def falling_into(self, entry: int) -> Instruction | None:
        """The end of another function that runs on into this one, as `__memcpy_chk` does."""
        last = self.before(entry)
        while last is not None and is_padding(last):
            last = self.before(last.ip)
        # A function that ends in a call never comes back from it.
        is_open = last is not None and falls_through(last) and last.flow_control not in CALLS
        return last if is_open else None

    def pointer_calls(self, start: int = 0, end: int = 1 << 32) -> Iterator[Instruction]:
        calls = self._tables["pointer_calls"]
        return map(self._code.at, calls[(calls >= start) & (calls <= end - 1)].tolist())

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

    def _sources(self, table: str, low: int, high: int) -> list[Instruction]:
        return list(map(self._code.at, _seconds(self._tables[table], low, high)))

    @functools.cached_property
    def _by_source(self) -> NDArray[Any]:
        return _sorted(np.concatenate([self.calls(), self._tables["takers"]])[:, ::-1])

    @functools.cached_property
    def _tables(self) -> dict[str, NDArray[Any]]:
        code = self._code
        if self._around is None:
            stream = io.BytesIO(code.elf.cached("flow", lambda: _sweep(code, _stretches(code))))
        else:
            stream = io.BytesIO(_sweep(code, _stretches_from(code, self._around), is_whole=False))
        return {name: np.load(stream) for name in _TABLES}


def _seconds(rows: NDArray[Any], low: int, high: int) -> list[int]:
    """The second column, where the first is from `low` to `high`."""
    first, last = np.searchsorted(
        rows[:, 0], np.array([min(low, _LAST), min(high + 1, _LAST)], np.uint32)
    )
    return list(dict.fromkeys(rows[first:last, 1].tolist()))


def _sweep(code: Code, stretches: Iterable[tuple[int, int]], is_whole: bool = True) -> bytes:
    starts: list[int] = []
    branches: dict[bool, list[tuple[int, int]]] = {False: [], True: []}  # by whether they call
    pointer_calls, taken = [], []
    takers = {Mnemonic.LEA, Mnemonic.MOV}
    resolvers = {content for content in code.slots.values() if isinstance(content, int)}
    resolvers |= {symbol.address for symbol in code.elf.exports if symbol.is_ifunc}
    resolvers.update(code.exported.get("__libc_ifunc_impl_list", ()))  # for glibc's own tests
    next_only, add_start = FlowControl.NEXT, starts.append
    for start, end in stretches:
        for instruction in code.between(start, end):
            add_start(instruction.ip)
            control = instruction.flow_control
            if control == next_only:
                is_taker = instruction.mnemonic in takers and start not in resolvers
                if is_taker and (address := code.address_taken_by(instruction)):
                    taken.append((address, instruction.ip))
            elif control in JUMPS and start <= instruction.near_branch_target < end:
                branches[False].append((instruction.near_branch_target, instruction.ip))
            elif control in (*JUMPS, *CALLS, FlowControl.INDIRECT_BRANCH):
                targets = code.targets(instruction)
                branches[control in CALLS] += [(to, instruction.ip) for to in targets or ()]
                if targets is None and control == FlowControl.INDIRECT_CALL:
                    pointer_calls.append(instruction.ip)

    stream = io.BytesIO()
    jumps, calls, pointers = map(_sorted, (branches[False], branches[True], taken))
    to_code = pointers[_is_code(code, pointers[:, 0])]
    methods = _methods(code, pointers[:, 0]) if is_whole else _sorted([])
    for table in (starts, jumps, calls, pointer_calls, to_code, methods):
        np.save(stream, np.asarray(table, np.uint64).astype(np.uint32, order="F"))
    return stream.getvalue()


def _stretches(code: Code) -> Iterator[tuple[int, int]]:
    """Decoding starts afresh at each function, so that data between them misleads it briefly."""
    edges = np.unique(np.array(code.functions, np.uint64))
    for start, size in code.elf.code_sections:
        if not code.is_plt(start):
            inner = edges[(edges > start) & (edges < start + size)].tolist()
            yield from zip([start, *inner], [*inner, start + size], strict=True)


def _stretches_from(code: Code, entry: int) -> list[tuple[int, int]]:
    """The functions that jumps lead to from `entry`, and single instructions outside functions."""
    found: set[tuple[int, int]] = set()
    waiting = [entry]
    while waiting and len(found) < _MOST_NEAR_STRETCHES:
        address = waiting.pop()
        function = code.function_at(address)
        stretch = function or (address, code.at(address).next_ip)
        if stretch not in found and code.is_code(address) and not code.is_plt(address):
            found.add(stretch)
            for each in code.between(*stretch):
                if each.flow_control in (*JUMPS, FlowControl.INDIRECT_BRANCH):
                    waiting += code.targets(each) or ()
            if not function and falls_through(code.at(address)):
                waiting.append(stretch[1])
    # The function before shows whether `entry` is said to lie inside one of its instructions.
    return sorted(found | set(filter(None, [code.function_at(entry - 1)])))


def _sorted(pairs: Any) -> NDArray[Any]:
    rows = np.array(pairs, np.uint64).reshape(-1, 2)
    rows = rows[rows[:, 0] < 1 << 32]
    return np.asfortranarray(rows[np.argsort(rows[:, 0], kind="stable")])


def _is_code(code: Code, addresses: NDArray[Any]) -> NDArray[Any]:
    is_code = np.zeros(len(addresses), bool)
    for start, size in code.elf.code_sections:
        is_code |= (addresses >= start) & (addresses < start + size)
    return is_code


def _methods(code: Code, taken: NDArray[Any]) -> NDArray[Any]:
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


def _data_pointers(code: Code) -> NDArray[Any]:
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
