"""Walks the stack of a thread that stands still, by the same rules as bpf/stacks.h."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from bpfsee.binaries.address_space import AddressSpace, Place
from bpfsee.binaries.modules import Module
from bpfsee.binaries.namer import WalkedStack
from bpfsee.binaries.stack_rules import stack_rules
from bpfsee.binaries.unwind import Kind, unpack_rule

MAX_FRAMES = 118

# Gives the bytes at an address in the process, and fewer than were asked for if it can't.
ReadMemory = Callable[[int, int], bytes]


class Registers(NamedTuple):
    pc: int  # inside the instruction: in a system call, that is one less than the register
    sp: int
    bp: int
    bx: int = 0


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
            place = space.locate(registers.pc)
            if not isinstance(place[0], Module):
                break
            places.append(place)
            kind, offset, bp_below = self._rule_at(*place)
            if kind in (Kind.OUTERMOST, Kind.UNKNOWN):
                return WalkedStack(places, kind == Kind.OUTERMOST)
            registers = _callers_registers(registers, kind, offset, bp_below, word)
        return WalkedStack(places, False)

    def _find_rule(self, module: Module, address: int) -> tuple[Kind, int, int]:
        rows = self._rules_of(module)
        index = rows["start"].searchsorted(address, "right")
        return unpack_rule(int(rows["rule"][index - 1]) if index else 0)


def _callers_registers(
    registers: Registers, kind: Kind, offset: int, bp_below: int, word: Callable[[int], int]
) -> Registers:
    pc, sp, bp, bx = registers
    if kind == Kind.SIGNAL:
        saved = sp + 40  # the registers in a ucontext_t
        return Registers(*(word(saved + 8 * number) for number in (16, 15, 10, 11)))
    base = {Kind.RBP: bp, Kind.RBX: bx}.get(kind, sp) + offset
    if kind == Kind.PLT and pc % 16 >= 11:
        base += 8
    elif kind == Kind.REALIGNED:
        base, bp = word(bp - offset), word(bp)
    return Registers(word(base - 8) - 1, base, word(base - bp_below) if bp_below else bp, bx)
