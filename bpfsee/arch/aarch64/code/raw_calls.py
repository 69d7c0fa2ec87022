"""Finds the system calls that code makes with an instruction of its own."""

import struct
from collections.abc import Iterator

OPCODE = struct.pack("<I", 0xD4000001)  # svc #0
_SET_UP = 12  # how many instructions before the call may load its number
_NUMBER_REGISTER = 8


def numbers_in(code: bytes) -> Iterator[int | None]:
    """Gives the number of each such call, or None if it is a variable."""
    at = code.find(OPCODE)
    while at >= 0:
        if at % 4 == 0:
            set_up = struct.iter_unpack("<I", code[max(at - 4 * _SET_UP, 0) : at])
            yield from _number_from([word for [word] in set_up])
        at = code.find(OPCODE, at + 1)


def _number_from(set_up: list[int]) -> Iterator[int | None]:
    for word in reversed(set_up):
        is_branch = word >> 26 & 7 == 0b101
        if word & 31 == _NUMBER_REGISTER and not is_branch:
            is_constant = word & 0x7FE00000 == 0x52800000  # movz
            yield word >> 5 & 0xFFFF if is_constant else None
            return
