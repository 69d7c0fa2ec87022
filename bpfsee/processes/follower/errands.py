"""System calls that the follower has a thread make, before that goes on with its own work."""

from typing import Protocol

from bpfsee.processes.tracee import SyscallStop


class Errand(Protocol):
    """Both methods return whether it is over, so that the thread needs no more stops."""

    def at_syscall(self, stop: SyscallStop) -> bool:
        """The thread is entering or leaving a system call."""

    def at_handler(self) -> bool:
        """The thread is about to act on a signal."""
