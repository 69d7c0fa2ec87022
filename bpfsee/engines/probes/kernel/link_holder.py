"""Keeps a link's descriptor in a thread of its own, so that it closes soon if bpfsee is killed.

A killed process closes its links one after another, and each close waits for the kernel's readers.
The probes of a hundred processes would then stay for half a minute. Threads that each have their
own table of descriptors close them side by side.
"""

import os
import signal
import threading

from bpfsee.linux import syscall

_UNSHARE, _HIGHEST = 2, 2**31 - 1


class LinkHolder(threading.Thread):
    """Takes `fd` over. Other threads see /dev/null under that number until `let_go()`."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        self._is_settled, self._may_end = threading.Event(), threading.Event()
        self._has_own_table = False
        self.start()
        self._is_settled.wait()
        if self._has_own_table:
            with open(os.devnull, "rb", buffering=0) as nothing:
                os.dup2(nothing.fileno(), fd, inheritable=False)

    def let_go(self) -> None:
        """Has the thread close the link in the background, and then end."""
        if self._has_own_table:
            os.close(self._fd)
        self._may_end.set()

    def run(self) -> None:
        # Python's signal handler writes to a descriptor that this thread won't have.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            syscall("close_range", self._fd + 1, _HIGHEST, _UNSHARE)
            self._has_own_table = True
            os.closerange(0, self._fd)
        except OSError:  # A seccomp filter forbids the call.
            pass
        finally:
            self._is_settled.set()
        self._may_end.wait()
        os.close(self._fd)
