"""What one instruction does, as far as the planner needs to know."""

import enum
from typing import NamedTuple

from bpfsee.arch.aarch64.code.site import ALWAYS, NEVER, X0, Site, register_test

BYTES = 4
NOP = 0xD503201F

_LAST_SCRATCH = 18  # A call may change the registers up to this one.


class Control(enum.Enum):
    NEXT = enum.auto()
    JUMP = enum.auto()
    BRANCH = enum.auto()  # a conditional jump
    CALL = enum.auto()
    POINTER_JUMP = enum.auto()
    POINTER_CALL = enum.auto()
    RETURN = enum.auto()
    SYSCALL = enum.auto()
    TRAP = enum.auto()


class Instruction(NamedTuple):
    address: int
    word: int

    def field(self, low: int, bits: int) -> int:
        return self.word >> low & (1 << bits) - 1

    def signed(self, low: int, bits: int) -> int:
        return self.field(low, bits) - (self.field(low + bits - 1, 1) << bits)

    @property
    def destination(self) -> int:
        return self.word & 31

    @property
    def base(self) -> int:
        """The first register that it reads."""
        return self.word >> 5 & 31

    @property
    def control(self) -> Control:
        word = self.word
        if word & 0x7C000000 == 0x14000000:
            return Control.CALL if word >> 31 else Control.JUMP
        if word >> 24 == 0x54 or word & 0x7C000000 == 0x34000000:
            return Control.BRANCH
        if word >> 25 == 0x6B:  # These have forms that check a signature too.
            by_operation = (Control.POINTER_JUMP, Control.POINTER_CALL, Control.RETURN)
            return by_operation[operation] if (operation := word >> 21 & 7) < 3 else Control.TRAP
        if word >> 24 == 0xD4:
            return Control.SYSCALL if word & 0xE0001F == 1 else Control.TRAP
        return Control.NEXT if word >> 16 else Control.TRAP

    @property
    def falls_through(self) -> bool:
        return self.control not in _ENDS

    @property
    def target(self) -> int | None:
        """Where a direct jump or call goes."""
        if self.control in (Control.JUMP, Control.CALL):
            return self.address + BYTES * self.signed(0, 26)
        if self.control == Control.BRANCH:
            return self.address + BYTES * self.signed(5, 14 if self._tests_a_bit else 19)
        return None

    @property
    def made_address(self) -> int | None:
        """What `adr` or `adrp` computes."""
        if self.word & 0x1F000000 != 0x10000000:
            return None
        distance = self.signed(5, 19) << 2 | self.field(29, 2)
        return (self.address >> 12) + distance << 12 if self.word >> 31 else self.address + distance

    @property
    def added(self) -> int | None:
        """The constant of `add x, x, #constant`."""
        return self.field(10, 12) if self.word >> 22 == 0x244 else None

    @property
    def loaded_at(self) -> int | None:
        """The offset of `ldr x, [x, #offset]`."""
        return 8 * self.field(10, 12) if self.word >> 22 == 0x3E5 else None

    @property
    def is_load_exclusive(self) -> bool:
        return self.word & 0x3FC00000 == 0x08400000

    @property
    def is_store_exclusive(self) -> bool:
        return self.word & 0x3FC00000 == 0x08000000

    @property
    def can_be_probed(self) -> bool:
        word = self.word
        is_literal_load = word & 0x3B000000 == 0x18000000  # Older kernels crash on emulating it.
        is_exclusive = word & 0x3F800000 == 0x08000000
        is_memory_operation = word & 0x3B200C00 == 0x19000400  # Three of them make one copy.
        checks_signature = word >> 25 == 0x6B and self.field(11, 1)
        is_refused = is_literal_load or is_exclusive or is_memory_operation or checks_signature
        return not is_refused and self.control not in (Control.SYSCALL, Control.TRAP)

    def writes(self, register: int) -> bool:
        """It knows the usual ways of writing a general register, and says no to the rest."""
        word = self.word
        if self.control in (Control.CALL, Control.POINTER_CALL):
            return register <= _LAST_SCRATCH
        is_arithmetic = word >> 26 & 7 == 0b100 or word >> 25 & 7 == 0b101
        is_comparison = word & 0x1FE00000 == 0x1A400000  # It has flags in place of a destination.
        is_load = word & 0x0E000000 == 0x08000000 and self.field(22, 1)
        if is_load and word >> 28 & 3 == 2 and self.field(10, 5) == register:  # a pair
            return True
        return self.destination == register and bool(
            is_load or (is_arithmetic and not is_comparison)
        )

    def site(self, taken: bool = True) -> Site:
        """A probe here, which counts when a conditional jump is `taken`, or else when it isn't."""
        is_emulated = self.control != Control.NEXT or self.made_address is not None
        return Site(
            self.address,
            condition=self._condition(taken) if self.control == Control.BRANCH else ALWAYS,
            stepped=not is_emulated,
            result=X0,
            to_next=BYTES,
            to_target=(self.target or self.address) - self.address,
            is_return=self.control == Control.RETURN,
        )

    @property
    def _tests_a_bit(self) -> bool:
        return self.word & 0x7E000000 == 0x36000000

    def _condition(self, taken: bool) -> int:
        if self.word >> 24 == 0x54:
            holding = (flags for flags in range(16) if _holds(self.field(0, 4), flags) == taken)
            return sum((1 << flags for flags in holding), NEVER)
        if self._tests_a_bit:
            low, bits = self.field(31, 1) << 5 | self.field(19, 5), 1
        else:
            low, bits = 0, 32 << self.field(31, 1)
        return register_test(self.destination, low, bits, is_zero=self.field(24, 1) != taken)


_ENDS = (Control.JUMP, Control.POINTER_JUMP, Control.RETURN, Control.TRAP)


def _holds(condition: int, flags: int) -> bool:
    v, c, z, n = (bool(flags >> bit & 1) for bit in range(4))
    tests = (z, c, n, v, c and not z, n == v, n == v and not z, True)
    return tests[condition >> 1] != (bool(condition & 1) and condition != 15)
