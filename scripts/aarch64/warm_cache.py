"""Examines the guest's libraries here, into a cache for the guest, where that takes minutes.

The arguments are the guest's root and the cache's folder.
"""

import os
import sys

os.uname = lambda real=os.uname(): os.uname_result((*real[:4], "aarch64"))  # noqa: B008

from bpfsee.binaries import cache  # noqa: E402
from bpfsee.binaries.elf import open_elf  # noqa: E402
from bpfsee.binaries.probe_plans import ProbePlans  # noqa: E402
from bpfsee.binaries.stack_rules import stack_rules  # noqa: E402
from bpfsee.binaries.unwind import unwind_rows  # noqa: E402

root, folder = sys.argv[1:]
cache.location = lambda: folder
for name in ("libc.so.6", "ld-linux-aarch64.so.1", "libm.so.6", "libstdc++.so.6", "libgcc_s.so.1"):
    elf = open_elf(os.path.realpath(f"{root}/usr/lib/aarch64-linux-gnu/{name}"))
    stack_rules(elf)
    unwind_rows(elf)
    plans = ProbePlans(elf)
    if name.startswith(("libc.", "libm.", "ld-")) and plans.functions:
        plans.callback_returns(is_loader=name.startswith("ld-"))
    plans.close()
