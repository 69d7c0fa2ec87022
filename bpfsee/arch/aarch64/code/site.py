"""A place for one probe."""

from typing import NamedTuple

ALWAYS, NEVER = 0xFFFFFFFF, 0
X0, NO_RESULT = 0, 32  # see `result_in` in bpf/common.h


class Site(NamedTuple):
    address: int
    return_slot: int = 0  # how far the caller's stack pointer is above ours when the probe fires
    # Whether a hit counts, for each value of the flags V, C, Z and N (from bit 0 of the index).
    condition: int = ALWAYS
    stepped: bool = False  # the kernel must single-step the instruction, which is far slower
    result: int = X0  # the register that holds it, at an exit
    to_next: int = 4  # the instruction's length
    to_target: int = 0  # how far a direct jump or call goes
    is_return: bool = False
