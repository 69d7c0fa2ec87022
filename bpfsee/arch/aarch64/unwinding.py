"""The rules that lead from a frame to its caller. bpf/arch/aarch64/unwinding.h follows them.

A rule says how to find the frame's base (the CFA, which is the caller's sp), the return address and
the caller's x29. Bits 0-2 hold a Kind, bits 3-4 a Return, bits 5-6 a FramePointer, bits 7-13 a slot
k, and bits 14-31 the kind's n, divided by 8. A return address may be signed: the walk strips it.
"""

import enum
import struct
from typing import NamedTuple

RETURN_SHIFT, FRAME_POINTER_SHIFT, SLOT_SHIFT, OFFSET_SHIFT = 3, 5, 7, 14
SIGNAL_RETURN = struct.pack("<2I", 0xD2801168, 0xD4000001)  # the code that a handler returns to
_SLOTS = 1 << OFFSET_SHIFT - SLOT_SHIFT


class Kind(enum.IntEnum):
    UNKNOWN = 0
    SP = 1  # CFA = sp + n
    FP = 2  # CFA = x29 + n
    OUTERMOST = 3
    SIGNAL = 4


class Return(enum.IntEnum):
    """Where the return address is. GCC saves it at the bottom of a frame, and Clang at the top."""

    IN_REGISTER = 0  # still in x30
    ABOVE_BOTTOM = 1  # at CFA - n + 8k
    BELOW_TOP = 2  # at CFA - 8k


class FramePointer(enum.IntEnum):
    """Where the caller's x29 is."""

    UNCHANGED = 0
    ONE_BELOW = 1  # in the word below the return address
    TWO_BELOW = 2
    LOST = 3


class Expression(NamedTuple):
    """A DWARF expression as libdw gives it: the operators, and each one's two operands."""

    operators: bytes
    operands: list[tuple[int, int]]


RETURN_ADDRESS_COLUMN, FRAME_POINTER_COLUMN = 30, 29  # DWARF's numbers for them

_KIND_OF_COLUMN = {FRAME_POINTER_COLUMN: Kind.FP, 31: Kind.SP}
_OP_PLUS_UCONST, _OP_BREGX, _OP_CFA = 0x23, 0x92, 0x9C
_AT_CFA = bytes([_OP_CFA, _OP_PLUS_UCONST])


def pack_rule(kind: Kind, offset: int, below_cfa: int, frame_pointer: FramePointer) -> int:
    """`below_cfa` is how far below it the return address is saved, or 0 if it isn't."""
    if offset % 8 or below_cfa % 8 or not 0 <= offset < 8 << 32 - OFFSET_SHIFT:
        return Kind.UNKNOWN
    if not below_cfa:
        place, slot = Return.IN_REGISTER, 0
    elif below_cfa < 8 * _SLOTS:
        place, slot = Return.BELOW_TOP, below_cfa // 8
    else:
        place, slot = Return.ABOVE_BOTTOM, (offset - below_cfa) // 8
    if not 0 <= slot < _SLOTS:
        return Kind.UNKNOWN
    fields = place << RETURN_SHIFT | frame_pointer << FRAME_POINTER_SHIFT | slot << SLOT_SHIFT
    return kind | fields | offset // 8 << OFFSET_SHIFT


LEAF_RULE = pack_rule(Kind.SP, 0, 0, FramePointer.UNCHANGED)
# A frame pointer here doesn't tell where its frame ends, so a walk can't go on by that alone.
FRAME_POINTER_RULE = Kind.UNKNOWN


def go_rule(frame_bytes: int) -> int:
    """Go saves x30 at the bottom of every frame, and x29 below it. An unknown size is -1."""
    if frame_bytes <= 0:
        return Kind.UNKNOWN if frame_bytes else LEAF_RULE
    return pack_rule(Kind.SP, frame_bytes, frame_bytes, FramePointer.ONE_BELOW)


def rule_from_dwarf(cfa: Expression, return_address: Expression, x29: Expression) -> int:
    """Packs the expressions that locate each. One without operators means "unchanged"."""
    column, offset = cfa.operands[0] if cfa.operands else (0, 0)
    x30_at, x29_at = _below_cfa(return_address), _below_cfa(x29)
    if cfa.operators != bytes([_OP_BREGX]) or column not in _KIND_OF_COLUMN or x30_at is None:
        return Kind.UNKNOWN
    frame_pointer = FramePointer.LOST
    if x29_at == 0:
        frame_pointer = FramePointer.UNCHANGED
    elif x30_at and x29_at in (x30_at + 8, x30_at + 16):
        frame_pointer = FramePointer((x29_at - x30_at) // 8)
    return pack_rule(_KIND_OF_COLUMN[column], offset, x30_at, frame_pointer)


def _below_cfa(saved: Expression) -> int | None:
    """Returns 0 if the register is unchanged, and None if it is kept in some other way."""
    if not saved.operators:
        return 0
    is_on_stack = saved.operators == _AT_CFA and saved.operands[-1][0] < 0
    return -saved.operands[-1][0] if is_on_stack else None
