"""One followed thread: what it is waiting for, and how it goes on."""

import signal

from bpfsee.processes import procfs
from bpfsee.processes.caller import signals_in
from bpfsee.processes.follower.cut_calls import CutCall
from bpfsee.processes.follower.errands import Errand
from bpfsee.processes.tracee import Tracee

_IGNORED_BY_DEFAULT = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
_SI_KERNEL = 0x80


class FollowedThread(Tracee):
    def __init__(self, tid: int) -> None:
        super().__init__(tid)
        self.errand: Errand | None = None
        self.is_leaving = False  # It is let go at its next stop.
        self._cut_call: CutCall | None = None

    @property
    def pid(self) -> int:
        return int(procfs.status(self.tid, "Tgid") or 0)

    def is_hook(self, number: int) -> bool:
        """Whether bpf/hooks.h sent the signal. Nothing else sends these two with this code."""
        return number in (signal.SIGCHLD, signal.SIGSTOP) and self.signal_code() == _SI_KERNEL

    def has_hook_pending(self) -> bool:
        return signal.SIGSTOP in signals_in(procfs.status(self.tid, "SigPnd") or "0")

    def is_being_suspended(self) -> bool:
        return signal.SIGTSTP in signals_in(procfs.status(self.tid, "ShdPnd") or "0")

    def woken_by(self, number: int, can_wait: bool) -> None:
        """Makes up for a wake-up that it would not have had untraced. 0 stands for ptrace's own."""
        before, self._cut_call = self._cut_call, None
        if self.errand:
            if not self._ignores(number) and self.errand.at_handler():
                self.errand = None
            return
        call = CutCall(self, before)
        if call.is_possible and self._ignores(number) and not call.begin(can_wait):
            self.errand = call

    def continue_errand(self) -> Errand | None:
        """At a system call. Returns the errand if that is now over."""
        errand = self.errand
        if not errand or not errand.at_syscall(self.syscall_stop()):
            return None
        self.errand = None
        self._cut_call = errand if isinstance(errand, CutCall) and errand.was_cut_again else None
        return errand

    def _ignores(self, number: int) -> bool:
        if not number:
            return True
        ignored, caught = (int(procfs.status(self.tid, f) or "0", 16) for f in ("SigIgn", "SigCgt"))
        bit = 1 << number - 1
        return bool(ignored & bit) or (number in _IGNORED_BY_DEFAULT and not caught & bit)
