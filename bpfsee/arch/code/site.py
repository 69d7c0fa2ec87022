"""A place for one probe. Each architecture's site.py says what its conditions and registers are."""

from typing import NamedTuple

ALWAYS, NEVER = 0xFFFFFFFF, 0


class Site(NamedTuple):
    address: int
    # How far the stack pointer has fallen since the function began, when the probe fires.
    return_slot: int = 0
    condition: int = ALWAYS  # when a hit counts
    stepped: bool = False  # the kernel must single-step the instruction, which is far slower
    result: int = 0  # the register that holds it, at an exit
    to_next: int = 0  # the instruction's length
    to_target: int = 0  # how far a direct jump or call goes
    is_return: bool = False
