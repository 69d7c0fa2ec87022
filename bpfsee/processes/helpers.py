"""What the processes and threads that bpfsee starts for its own work have in common."""

import contextlib
import gc
import os
import signal
import threading

from bpfsee.processes.caller import open_descriptors


def close_all_but(descriptor: int) -> None:
    """Call it in a forked helper, so that it keeps none of bpfsee's pipes and files open."""
    gc.disable()  # A collected file would close its number again.
    for each in set(open_descriptors()) - {descriptor}:
        os.close(each)


def kill_and_reap(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def start_without_signals(thread: threading.Thread) -> None:
    """The thread then takes none of the signals that are meant for the main thread or the relay."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
