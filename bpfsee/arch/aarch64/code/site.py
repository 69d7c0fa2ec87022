"""What a Site holds on AArch64.

Its condition has a bit for each value of the flags V, C, Z and N (from bit 0 of the index), or else
it is a `register_test`.
"""

from bpfsee.arch.code.site import ALWAYS, NEVER, Site

__all__ = ["ALWAYS", "NEVER", "NO_RESULT", "X0", "Site", "register_test"]

X0, NO_RESULT = 0, 32  # see `result_in` in bpf/common.h


def register_test(register: int, low: int, bits: int, is_zero: bool) -> int:
    """A condition that asks whether some bits of a register are all zero, or else that they
    aren't. `condition_holds` in bpf/arch/aarch64.h reads it."""
    return 1 << 30 | is_zero << 17 | 64 - bits << 11 | low << 5 | register
