"""The rules that lead from a frame to its caller. bpf/arch/x86_64/unwinding.h follows them.

A rule says how to find the frame's base (the CFA, just above the return address) and the
caller's rbp. Bits 0-2 hold a Kind, bits 3-8 a slot k (rbp is saved at CFA - 8k; 0 if unchanged)
and bits 9-31 the kind's n, divided by 8.
"""

import enum
from typing import NamedTuple

SLOT_SHIFT = 3
OFFSET_SHIFT = 9
SIGNAL_RETURN = bytes.fromhex("48c7c00f000000 0f05")  # the code that a handler returns to


class Kind(enum.IntEnum):
    UNKNOWN = 0
    RSP = 1  # CFA = rsp + n
    RBP = 2  # CFA = rbp + n
    OUTERMOST = 3
    SIGNAL = 4
    PLT = 5  # CFA = rsp + n, and 8 more where rip % 16 >= 11
    RBX = 6  # CFA = rbx + n
    REALIGNED = 7  # CFA = *(rbp - n), and rbp is saved at *rbp


class Expression(NamedTuple):
    """A DWARF expression as libdw gives it: the operators, and each one's two operands."""

    operators: bytes
    operands: list[tuple[int, int]]


RETURN_ADDRESS_COLUMN, FRAME_POINTER_COLUMN = 16, 6  # DWARF's numbers for them

_KIND_OF_COLUMN = {3: Kind.RBX, FRAME_POINTER_COLUMN: Kind.RBP, 7: Kind.RSP}
_OP_DEREF, _OP_PLUS_UCONST, _OP_BREG_RBP, _OP_BREGX, _OP_CFA = 0x06, 0x23, 0x76, 0x92, 0x9C
_PLT_OPERATORS = bytes.fromhex("77 80 3f 1a 3b 2a 33 24 22")
_AT_CFA = bytes([_OP_CFA, _OP_PLUS_UCONST])
_AT_RBP = bytes([_OP_CFA, _OP_BREG_RBP])


def pack_rule(kind: Kind, offset: int, rbp_below_cfa: int) -> int:
    if offset % 8 or rbp_below_cfa % 8 or not 0 <= offset < 8 << 23 or rbp_below_cfa >= 8 << 6:
        return Kind.UNKNOWN
    return kind | rbp_below_cfa // 8 << SLOT_SHIFT | offset // 8 << OFFSET_SHIFT


FRAME_POINTER_RULE = pack_rule(Kind.RBP, 16, 16)


def go_rule(frame_bytes: int) -> int:
    """Go saves rbp at the top of every frame that isn't empty. The size is -1 if it's unknown."""
    return pack_rule(Kind.RSP, frame_bytes + 8, 16 if frame_bytes else 0)


def rule_from_dwarf(cfa: Expression, return_address: Expression, rbp: Expression) -> int:
    """Packs the expressions that locate each. One without operators means "unchanged"."""
    if return_address.operators != _AT_CFA or return_address.operands[-1][0] != -8:
        return Kind.UNKNOWN
    rbp_offset = rbp.operands[-1][0] if rbp.operands else 0
    first, second = cfa.operands[0] if cfa.operands else (0, 0)
    is_realigned = cfa.operators == bytes([_OP_BREG_RBP, _OP_DEREF])
    if is_realigned and (rbp.operators, rbp_offset) == (_AT_RBP, 0):
        return pack_rule(Kind.REALIGNED, -first, 0)
    if rbp.operators and (rbp.operators != _AT_CFA or rbp_offset >= 0):
        return Kind.UNKNOWN
    if cfa.operators == _PLT_OPERATORS:
        return pack_rule(Kind.PLT, first, -rbp_offset)
    if cfa.operators == bytes([_OP_BREGX]) and first in _KIND_OF_COLUMN:
        return pack_rule(_KIND_OF_COLUMN[first], second, -rbp_offset)
    return Kind.UNKNOWN
