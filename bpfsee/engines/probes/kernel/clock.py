"""The time as BPF programs tell it, which a time namespace doesn't shift."""

import functools
import time
from pathlib import Path


def kernel_ns() -> int:
    return time.monotonic_ns() - _shift_ns()


@functools.cache
def _shift_ns() -> int:
    offsets = Path("/proc/self/timens_offsets")
    if not offsets.exists():  # the kernel is built without them
        return 0
    _, seconds, nanoseconds, *_ = offsets.read_text().split()
    return int(seconds) * 10**9 + int(nanoseconds)
