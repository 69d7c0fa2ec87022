"""Held threads spin. Whatever they wait for must not wait behind them for a whole time slice, for
a CPU or for the lock on their memory, so it runs in real time."""

import contextlib
import os
from collections.abc import Iterator


def go_first() -> None:
    """For the rest of this thread's life, where that is allowed."""
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))


@contextlib.contextmanager
def first_in_line() -> Iterator[None]:
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    go_first()
    try:
        yield
    finally:
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, *before)
