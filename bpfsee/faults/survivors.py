"""Finds the processes of a run that are still there, and kills them."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from bpfsee.faults.state import SharedState
from bpfsee.linux import pidfd_open, pidfd_send_signal
from bpfsee.processes import procfs

# In /proc/PID/stat, after the name. An exec zeroes where code and stack lie, and then moves them.
_START_TIME, _ADDRESSES = 19, slice(23, 26)
_STUCK_SECONDS = 5  # for a process that doesn't come out of the kernel


class Survivors:
    """PIDs are reused, and the program can write any into the list, so each is checked."""

    def __init__(self, shim: Path, supervisor: Path) -> None:
        self._shim, self._supervisor = os.fsencode(shim), os.fsencode(supervisor)
        self._since = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))

    def of(self, state: SharedState) -> list[int]:
        """One may fork and end while the list is checked, so that is read again."""
        seen: set[int] = set()
        while new := state.pids() - seen:
            if found := sorted(filter(self.has, new)):
                return found
            seen |= new
        return []

    def kill(self, state: SharedState) -> None:
        state.doom()
        deadline = time.monotonic() + _STUCK_SECONDS
        while sum(map(self._kill, self.of(state))) and time.monotonic() < deadline:
            time.sleep(0.001)

    def has(self, pid: int) -> bool:
        deadline = time.monotonic() + _STUCK_SECONDS
        try:
            while tid := procfs.live_thread(pid):
                # In the middle of an exec, neither the environment nor the shim can be seen.
                before = procfs.stat(tid)[_ADDRESSES]
                has_shim = any(self._shim in procfs.read(tid, name) for name in ("environ", "maps"))
                if has_shim or self.is_supervised(tid):
                    return True
                is_settled = (
                    before[:1] not in ([], [b"0"]) and before == procfs.stat(tid)[_ADDRESSES]
                )
                if is_settled or time.monotonic() > deadline:
                    break
                time.sleep(0.001)
        except PermissionError:  # ssh-agent and its like hide both, even from their own user
            return os.geteuid() != 0 and self._is_new_and_own(pid)
        return False

    def is_supervised(self, tid: int) -> bool:
        tracer = int(procfs.status(tid, "TracerPid") or 0)
        return bool(tracer) and procfs.read(tracer, "cmdline").startswith(self._supervisor + b"\0")

    def _is_new_and_own(self, pid: int) -> bool:
        with suppress(ProcessLookupError, PermissionError, IndexError):
            os.kill(pid, 0)
            return int(procfs.stat(pid)[_START_TIME]) >= self._since
        return False

    def _kill(self, pid: int) -> bool:
        with suppress(ProcessLookupError, PermissionError):
            pidfd = pidfd_open(pid)
            try:
                if self.has(pid):  # again, now that the PID is pinned
                    pidfd_send_signal(pidfd, signal.SIGKILL)
                    return True
            finally:
                os.close(pidfd)
        return False
