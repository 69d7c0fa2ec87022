"""Who jumps and calls where, across a whole file. One sweep finds it, and is cached."""

import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from iced_x86 import FlowControl, Instruction, Mnemonic
from numpy.typing import NDArray

from bpfsee.binaries.elf import RelocationKind
from bpfsee.binaries.tables import view
from bpfsee.binaries.x86.code import Code
from bpfsee.binaries.x86.instructions import JUMPS, falls_through, is_padding

_CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)
_TABLES = ("starts", "jumps", "calls", "pointer_calls", "taken_in_code", "taken_in_data")


class Flow:
    def __init__(self, code: Code) -> None:
        self._code = code

    def jumps_into(self, low: int, high: int) -> list[Instruction]:
        """The jumps that land from `low` to `high`, directly or through the PLT."""
        return self._sources("jumps", low, high)

    def calls_to(self, address: int) -> list[Instruction]:
        return self._sources("calls", address, address)

    def calls(self) -> NDArray[Any]:
        """Rows of a target and a source, for every call and jump whose target is known."""
        return np.concatenate([self._tables["calls"], self._tables["jumps"]])

    def before(self, address: int) -> Instruction | None:
        starts = self._tables["starts"]
        index = int(np.searchsorted(starts, np.uint32(address))) - 1
        previous = self._code.at(int(starts[index])) if index >= 0 else None
        return previous if previous is not None and previous.next_ip == address else None

    def falling_into(self, entry: int) -> Instruction | None:
        """The end of another function that runs on into this one, as `__memcpy_chk` does."""
        last = self.before(entry)
        while last is not None and is_padding(last):
            last = self.before(last.ip)
        # A function that ends in a call never comes back from it.
        is_open = last is not None and falls_through(last) and last.flow_control not in _CALLS
        return last if is_open else None

    def pointer_calls(self) -> Iterator[Instruction]:
        return map(self._code.at, self._tables["pointer_calls"].tolist())

    @functools.cached_property
    def taken_in_code(self) -> set[int]:
        """The code addresses that instructions make pointers of."""
        return set(self._tables["taken_in_code"].tolist())

    @functools.cached_property
    def taken_in_data(self) -> set[int]:
        """The code addresses that stand in tables."""
        return set(self._tables["taken_in_data"].tolist())

    def _sources(self, table: str, low: int, high: int) -> list[Instruction]:
        rows = self._tables[table]
        first, last = np.searchsorted(rows[:, 0], np.array([low, high + 1], np.uint32))
        return [self._code.at(source) for source in dict.fromkeys(rows[first:last, 1].tolist())]

    @functools.cached_property
    def _tables(self) -> dict[str, NDArray[Any]]:
        stream = io.BytesIO(self._code.elf.cached("flow", lambda: _sweep(self._code)))
        return {name: np.load(stream) for name in _TABLES}


def _sweep(code: Code) -> bytes:
    starts: list[int] = []
    branches: dict[bool, list[tuple[int, int]]] = {False: [], True: []}  # by whether they call
    pointer_calls, taken = [], set()
    takers = {Mnemonic.LEA, Mnemonic.MOV} if code.has_fixed_address else {Mnemonic.LEA}
    resolvers = {content for content in code.slots.values() if isinstance(content, int)}
    resolvers |= {symbol.address for symbol in code.elf.exports if symbol.is_ifunc}
    next_only, add_start = FlowControl.NEXT, starts.append
    for start, end in _stretches(code):
        for instruction in code.between(start, end):
            add_start(instruction.ip)
            control = instruction.flow_control
            if control == next_only:
                if instruction.mnemonic in takers and start not in resolvers:
                    taken.add(code.address_taken_by(instruction) or 0)
            elif control in JUMPS and start <= instruction.near_branch_target < end:
                branches[False].append((instruction.near_branch_target, instruction.ip))
            elif control in (*JUMPS, *_CALLS, FlowControl.INDIRECT_BRANCH):
                targets = code.targets(instruction)
                branches[control in _CALLS] += [(to, instruction.ip) for to in targets or ()]
                if targets is None and control == FlowControl.INDIRECT_CALL:
                    pointer_calls.append(instruction.ip)

    stream = io.BytesIO()
    jumps, calls = (_by_target(branches[is_call]) for is_call in (False, True))
    in_code, in_data = (_only_code(code, found) for found in (list(taken), _data_pointers(code)))
    for table in (starts, jumps, calls, pointer_calls, in_code, in_data):
        np.save(stream, np.asarray(table, np.uint64).astype(np.uint32, order="F"))
    return stream.getvalue()


def _stretches(code: Code) -> Iterator[tuple[int, int]]:
    """Decoding starts afresh at each function, so that data between them misleads it briefly."""
    edges = np.unique(np.array(code.functions, np.uint64))
    for start, size in code.elf.code_sections:
        if not code.is_plt(start):
            inner = edges[(edges > start) & (edges < start + size)].tolist()
            yield from zip([start, *inner], [*inner, start + size], strict=True)


def _by_target(pairs: list[tuple[int, int]]) -> NDArray[Any]:
    rows = np.array(pairs, np.uint64).reshape(-1, 2)
    rows = rows[rows[:, 0] < 1 << 32]
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _only_code(code: Code, addresses: Any) -> NDArray[Any]:
    values = np.unique(np.asarray(addresses, np.uint64))
    is_code = np.zeros(len(values), bool)
    for start, size in code.elf.code_sections:
        is_code |= (values >= start) & (values < start + size)
    return values[is_code]


def _data_pointers(code: Code) -> Any:
    elf = code.elf
    if code.has_fixed_address:  # no relocation marks them
        data = (elf.read(s.vaddr, s.filesz)[-s.vaddr % 8 :] for s in elf.segments if s.writable)
        return np.concatenate([np.zeros(0, np.uint64), *(view(part, "<u8") for part in data)])
    pointers = []
    for _, kind, symbol, addend in elf.relocations:
        if kind == RelocationKind.RELATIVE and addend > 0:
            pointers.append(addend)
        elif kind == RelocationKind.ABSOLUTE and symbol:
            pointers += code.exported.get(symbol, ())
    return pointers
