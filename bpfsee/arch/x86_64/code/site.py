"""What a Site holds on x86-64.

Its condition has a bit for each value of the flags C, P, Z, S and O (from bit 0 of the index).
"""

from bpfsee.arch.code.site import ALWAYS, NEVER, Site

__all__ = ["ALWAYS", "NEVER", "NO_RESULT", "RAX", "ZERO", "Site"]

RAX, ZERO, NO_RESULT = 10, 15, 16  # see `result_in` in bpf/common.h
