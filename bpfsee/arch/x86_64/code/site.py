"""A place for one probe."""

from typing import NamedTuple

ALWAYS, NEVER = 0xFFFFFFFF, 0
RAX, ZERO, NO_RESULT = 10, 15, 16  # see `result_in` in bpf/common.h


class Site(NamedTuple):
    address: int
    # How far the call's return address is above the stack pointer when the probe fires.
    return_slot: int = 0
    # Whether a hit counts, for each value of the flags C, P, Z, S and O (from bit 0 of the index).
    condition: int = ALWAYS
    stepped: bool = False  # the kernel must single-step the instruction, which is far slower
    result: int = RAX  # the register that holds it, at an exit
    to_next: int = 0  # the instruction's length
    to_target: int = 0  # how far a direct jump or call goes
    is_return: bool = False
