"""Keeps a descriptor in a thread that has a table of descriptors to itself.

A killed process closes its links one after another, and each close waits for the kernel's readers.
The links of a hundred processes would stay for half a minute. Threads die side by side.
"""

import os
import signal
import threading

from bpfsee.linux import syscall

_UNSHARE, _HIGHEST = 2, 2**31 - 1


class Apart(threading.Thread):
    """Takes `fd` over. The number stays in use, for /dev/null, until `let_go()`."""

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
        """The thread ends once the descriptor is closed."""
        if self._has_own_table:
            os.close(self._fd)
        self._may_end.set()

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # handlers write to fds
        try:
            syscall("close_range", self._fd + 1, _HIGHEST, _UNSHARE)
            self._has_own_table = True
            os.closerange(0, self._fd)
        except OSError:  # a seccomp filter forbids it
            pass
        finally:
            self._is_settled.set()
        self._may_end.wait()
        os.close(self._fd)
