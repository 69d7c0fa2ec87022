"""A process that tidies up if bpfsee dies without doing so, as it does of SIGKILL."""

import gc
import os
import select
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bpfsee.linux import pidfd_open
from bpfsee.processes import procfs
from bpfsee.processes.caller import open_descriptors
from bpfsee.processes.launch import fork

_POLL_MS = 100


@contextmanager
def janitor(tidy: Callable[[], None], on_stop: Callable[[bool], None] | None) -> Iterator[None]:
    """`tidy` runs in a copy of this process as it is now, with no descriptor open.

    So does `on_stop`: with True while bpfsee is stopped, and once with False when it goes on.
    """
    ours = pidfd_open(os.getpid())
    try:
        if (pid := fork()) == 0:
            try:
                _outlive(ours, on_stop)
                tidy()
            finally:
                os._exit(0)
    finally:
        os.close(ours)
    try:
        os.setpgid(pid, pid)  # a signal for our whole group must spare it
        yield
    finally:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _outlive(pidfd: int, on_stop: Callable[[bool], None] | None) -> None:
    gc.disable()  # a collected file would close its number again
    for fd in set(open_descriptors()) - {pidfd}:
        os.close(fd)
    ended = select.poll()
    ended.register(pidfd, select.POLLIN)
    parent, was_stopped = os.getppid(), False
    while not ended.poll(_POLL_MS if on_stop else None):
        is_stopped = procfs.stat(parent)[:1] == [b"T"]
        if on_stop and (is_stopped or was_stopped):
            on_stop(is_stopped)
        was_stopped = is_stopped
