"""One file's machine code: its instructions, functions, PLT and IFUNC resolvers."""

import bisect
import functools
from collections.abc import Iterator

import numpy as np
from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, OpKind

from bpfsee.arch.x86_64.unwinding import OFFSET_SHIFT, Kind
from bpfsee.binaries.elf import Elf, RelocationKind
from bpfsee.binaries.unwind import unwind_rows

_LONGEST_INSTRUCTION = 15
_LONGEST_RESOLVER = 1024
_PLT_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")
_GOT_KINDS = (RelocationKind.JUMP_SLOT, RelocationKind.GLOB_DAT, RelocationKind.IRELATIVE)


class Code:
    def __init__(self, elf: Elf) -> None:
        self.elf = elf
        self.at = functools.cache(self._decode)
        self.implementations = functools.cache(self._implementations)

    def _decode(self, address: int) -> Instruction:
        return Decoder(64, self.elf.read(address, _LONGEST_INSTRUCTION), ip=address).decode()

    def between(self, start: int, end: int) -> Iterator[Instruction]:
        return iter(Decoder(64, self.elf.read(start, end - start), ip=start))

    def is_code(self, address: int) -> bool:
        return any(0 <= address - start < size for start, size in self.elf.code_sections)

    def is_executable(self, address: int) -> bool:
        return any(s.executable and 0 <= address - s.vaddr < s.filesz for s in self.elf.segments)

    @functools.cached_property
    def sure_entries(self) -> set[int]:
        """Those that the loader relies on, and those on which two tables agree."""
        unwound = {start for start, _ in self.elf.function_ranges}
        agreed = unwound.intersection(symbol.address for symbol in self.elf.symbols)
        return agreed.union([self.elf.entry], *self.exported.values())

    def function_at(self, address: int) -> tuple[int, int] | None:
        """Its start and end. A compiler's cold part is a function of its own."""
        index = bisect.bisect(self.functions, (address, 1 << 64)) - 1
        return self.functions[index] if index >= 0 and address < self.functions[index][1] else None

    @functools.cached_property
    def functions(self) -> list[tuple[int, int]]:
        """From the unwind information, and from symbols where there is none, as in musl."""
        symbols = [*self.elf.exports, *self.elf.symbols]
        ranges = dict([(s.address, s.address + s.size) for s in symbols] + self.elf.function_ranges)
        functions: list[tuple[int, int]] = []
        for start, end in sorted(ranges.items()):
            if start < end and (not functions or start >= functions[-1][1]):
                functions.append((start, end))
        return functions

    @functools.cached_property
    def starts(self) -> set[int]:
        return {start for start, _ in self.functions}

    def frame_at(self, address: int) -> tuple[Kind, int]:
        """The register from which the return address is found here, and its distance."""
        starts, rules = self._unwind_table
        index = int(np.searchsorted(starts, np.uint32(address & 0xFFFFFFFF), "right")) - 1
        rule = int(rules[index]) if index >= 0 else 0
        return Kind(rule & 7), (rule >> OFFSET_SHIFT) * 8 - 8

    @functools.cached_property
    def _unwind_table(self) -> tuple[np.ndarray, np.ndarray]:
        rows = unwind_rows(self.elf)
        return rows["start"].copy(), rows["rule"]

    def _implementations(self, resolver: int) -> tuple[int, ...]:
        """Every function that an IFUNC resolver can return: the target's CPU chooses."""
        found = {address for address in self._resolver_constants(resolver) if self.is_code(address)}
        return tuple(sorted(found))

    def _resolver_constants(self, resolver: int) -> Iterator[int]:
        _, end = self.function_at(resolver) or (0, resolver + _LONGEST_RESOLVER)
        for instruction in self.between(resolver, end):
            if (address := self.address_taken_by(instruction)) is not None:
                yield address

    def address_taken_by(self, instruction: Instruction) -> int | None:
        if instruction.mnemonic == Mnemonic.LEA and instruction.is_ip_rel_memory_operand:
            return instruction.ip_rel_memory_address
        if instruction.mnemonic == Mnemonic.MOV and instruction.is_ip_rel_memory_operand:
            name = self.slots.get(instruction.ip_rel_memory_address)
            return self._plain_exports.get(name) if isinstance(name, str) else None
        if instruction.mnemonic == Mnemonic.MOV and self.has_fixed_address:
            is_constant = instruction.op1_kind in (OpKind.IMMEDIATE32, OpKind.IMMEDIATE32TO64)
            return instruction.immediate(1) if is_constant else None
        return None

    @functools.cached_property
    def _plain_exports(self) -> dict[str, int]:
        return {each.name: each.address for each in self.elf.exports if not each.is_ifunc}

    @functools.cached_property
    def has_fixed_address(self) -> bool:
        return bool(self.elf.segments and self.elf.segments[0].vaddr)

    def slot_used_by(self, instruction: Instruction) -> int | None:
        """The GOT slot that a call or jump goes through, by itself or by way of the PLT."""
        if instruction.flow_control not in (FlowControl.INDIRECT_CALL, FlowControl.INDIRECT_BRANCH):
            if not self.is_plt(instruction.near_branch_target):
                return None
            instruction = self.at(instruction.near_branch_target)
            while instruction.flow_control == FlowControl.NEXT and self.is_plt(instruction.ip):
                instruction = self.at(instruction.next_ip)
        slot = instruction.ip_rel_memory_address if instruction.is_ip_rel_memory_operand else None
        return slot if slot in self.slots else None

    def is_plt(self, address: int) -> bool:
        return any(0 <= address - start < size for start, size in self._plt_sections)

    @functools.cached_property
    def _plt_sections(self) -> list[tuple[int, int]]:
        return list(filter(None, map(self.elf.section, _PLT_SECTIONS)))

    @functools.cached_property
    def slots(self) -> dict[int, str | int]:
        """What each GOT slot holds: a symbol's name, or an IFUNC resolver's address."""
        return {r.address: r.symbol or r.addend for r in self.elf.relocations_of(_GOT_KINDS)}

    def targets(self, instruction: Instruction) -> tuple[int, ...] | None:
        """Where in this file a call or jump can land: nowhere if it leaves, None if unknown."""
        slot = self.slot_used_by(instruction)
        if slot is not None:
            content = self.slots[slot]
            if isinstance(content, int):
                return self.implementations(content)
            return self.exported.get(content, ())
        target = instruction.near_branch_target
        return (target,) if target else None

    @functools.cached_property
    def exported(self) -> dict[str, tuple[int, ...]]:
        """The code behind each exported name, for all its versions and CPUs."""
        code: dict[str, tuple[int, ...]] = {}
        for name, address, _, is_ifunc in self.elf.exports:
            found = self.implementations(address) if is_ifunc else (address,)
            code[name] = code.get(name, ()) + found
        return code
