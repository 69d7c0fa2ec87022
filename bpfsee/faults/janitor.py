"""A process that tidies up if bpfsee dies without doing so, as it does of SIGKILL."""

import gc
import os
import select
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bpfsee.linux import pidfd_open
from bpfsee.processes.caller import open_descriptors
from bpfsee.processes.launch import fork


@contextmanager
def janitor(tidy: Callable[[], None]) -> Iterator[None]:
    """`tidy` runs in a copy of this process as it is now, with no descriptor open."""
    ours = pidfd_open(os.getpid())
    try:
        if (pid := fork()) == 0:
            try:
                _outlive(ours)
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


def _outlive(pidfd: int) -> None:
    gc.disable()  # a collected file would close its number again
    for fd in set(open_descriptors()) - {pidfd}:
        os.close(fd)
    ended = select.poll()
    ended.register(pidfd, select.POLLIN)
    ended.poll()
