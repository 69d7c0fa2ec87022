"""Walks the stack of a thread that stands still, by the same rules as bpf/stacks.h."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from bpfsee.arch import unwinding
from bpfsee.binaries.address_space import AddressSpace, Place
from bpfsee.binaries.generated import GeneratedCode
from bpfsee.binaries.modules import Module
from bpfsee.binaries.namer import WalkedStack
from bpfsee.binaries.stack_rules import stack_rules

MAX_FRAMES = 118

# Gives the bytes at an address in the process, and fewer than were asked for if it can't.
ReadMemory = Callable[[int, int], bytes]
Registers: TypeAlias = unwinding.Registers


class Walker:
    """Keeps the rules of each module that it has met, so use one for many walks."""

    def __init__(self) -> None:
        self._rules_of = functools.cache(lambda module: stack_rules(module.elf))
        self._rule_at = functools.cache(self._find_rule)

    def walk(self, space: AddressSpace, registers: Registers, read: ReadMemory) -> WalkedStack:
        def word(address: int) -> int:
            return int.from_bytes(read(address, 8), "little") if 0 < address < 1 << 63 else 0

        places: list[Place] = []
        while len(places) < MAX_FRAMES:
            code, address = place = space.locate(registers.pc)
            if isinstance(code, Module):
                rule = self._rule_at(code, address)
            elif isinstance(code, GeneratedCode) and word(address + 1):
                rule = unwinding.generated_code_rule(registers, word)
            else:
                break
            places.append(place)
            if rule in (unwinding.Kind.OUTERMOST, unwinding.Kind.UNKNOWN):
                return WalkedStack(places, rule == unwinding.Kind.OUTERMOST)
            registers = unwinding.callers_registers(registers, rule, word)
        return WalkedStack(places, False)

    def _find_rule(self, module: Module, address: int) -> int:
        rows = self._rules_of(module)
        index = rows["start"].searchsorted(address, "right")
        return int(rows["rule"][index - 1]) if index else unwinding.Kind.UNKNOWN
