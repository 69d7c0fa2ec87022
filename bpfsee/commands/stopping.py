"""Lets a command end in good order, with its report, when it is asked to stop."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Within this, SIGINT, SIGTERM and SIGHUP are only added to the list that it yields."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with ExitStack() as restore:
        for number in numbers:
            before = signal.signal(number, lambda number, frame: received.append(number))
            restore.callback(signal.signal, number, before)
        yield received
