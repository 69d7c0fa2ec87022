"""The folder from which one run at a time loads the shim and its state.

Any user can use the files, but only the run's processes know where they are.
"""

import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bpfsee.errors import BpfseeError
from bpfsee.faults.layout import Option
from bpfsee.faults.plan import FaultPlan
from bpfsee.faults.shim import RUN_NAME, shim_path
from bpfsee.faults.state import SharedState
from bpfsee.linux import pidfd_open, pidfd_send_signal
from bpfsee.targets import procfs
from bpfsee.targets.launch import Launch, caller_environment
from bpfsee.targets.selection import ProcessFilter

_LINEAGE_VARIABLE = "BPFSEE_LINEAGE"
_START_TIME_FIELD = 18  # in /proc/PID/stat, after the state
_EXEC_SECONDS = 0.1
_KILL_SECONDS = 5  # one that is stuck in the kernel dies when it comes out


class Stage:
    """A context manager."""

    def __init__(self) -> None:
        library = shim_path()
        self._state: SharedState | None = None
        self._armed_at = 0  # in clock ticks since boot
        self._folder = _make_folder()
        try:
            secret = Path(self._folder, os.urandom(12).hex())
            secret.mkdir()
            self._shim = str(secret / RUN_NAME)
            shutil.copyfile(library, self._shim)
            for path, mode in ((self._shim, 0o755), (secret, 0o711), (self._folder, 0o711)):
                os.chmod(path, mode)
        except BaseException:
            shutil.rmtree(self._folder)
            raise

    def __enter__(self) -> "Stage":
        return self

    def __exit__(self, *exception: object) -> None:
        self._retire()
        shutil.rmtree(self._folder, ignore_errors=True)

    def arm(
        self, plan: FaultPlan, processes: ProcessFilter, options: Option | None = None
    ) -> SharedState:
        """A new file for each run, so that nothing left of an earlier one writes to it."""
        self._retire()
        self._armed_at = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
        self._state = SharedState(self._shim + ".state", plan, processes, options or Option(0))
        return self._state

    def preloaded(self, launch: Launch) -> Launch:
        """The shim goes first, so that it stands in front of a preloaded allocator too."""
        theirs = launch.env.get("LD_PRELOAD", caller_environment().get("LD_PRELOAD"))
        preload = f"{self._shim}:{theirs}" if theirs else self._shim
        return replace(launch, env={**launch.env, "LD_PRELOAD": preload, _LINEAGE_VARIABLE: "1"})

    def survivors(self) -> list[int]:
        pids = self._state.pids() if self._state else ()
        return sorted(pid for pid in pids if self._is_ours(pid))

    def kill_survivors(self) -> None:
        """Also those that have left the session, and those forked meanwhile."""
        deadline = time.monotonic() + _KILL_SECONDS
        while sum(map(self._kill, self.survivors())) and time.monotonic() < deadline:
            time.sleep(0.001)

    def _kill(self, pid: int) -> bool:
        with suppress(ProcessLookupError, PermissionError):
            pidfd = pidfd_open(pid)
            try:
                if self._is_ours(pid):  # again, now that the PID is pinned
                    pidfd_send_signal(pidfd, signal.SIGKILL)
                    return True
            finally:
                os.close(pidfd)
        return False

    def _is_ours(self, pid: int) -> bool:
        """PIDs are reused, and the program can write any into the list."""
        name = os.fsencode(self._shim)
        try:
            return name in _environment(pid) or name in Path(f"/proc/{pid}/maps").read_bytes()
        except PermissionError:  # ssh-agent and its like hide both, even from their own user
            return os.geteuid() != 0 and self._is_new_and_own(pid)
        except OSError:
            return False

    def _is_new_and_own(self, pid: int) -> bool:
        with suppress(OSError):
            os.kill(pid, 0)
            state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return state != b"Z" and int(fields[_START_TIME_FIELD]) >= self._armed_at
        return False

    def _retire(self) -> None:
        if self._state:
            self._state.end_faults()
            self._state.close()
            self._state = None
            with suppress(FileNotFoundError):
                os.unlink(self._shim + ".state")


def _make_folder() -> str:
    places = filter(None, ("/dev/shm", "/tmp", os.environ.get("TMPDIR"), "/var/tmp"))
    usable = [Path(place).resolve() for place in places if _can_preload_from(place)]
    for place in sorted(usable, key=lambda place: not _is_public(place)):
        with suppress(OSError):
            return tempfile.mkdtemp(prefix="bpfsee-", dir=place)
    raise BpfseeError(
        "no place for the fault shim: /dev/shm, /tmp and /var/tmp are full, read-only or noexec. "
        "Set TMPDIR to a folder whose path has no space or colon."
    )


def _can_preload_from(place: str) -> bool:
    with suppress(OSError):
        space = os.statvfs(place)
        roomy = space.f_bavail * space.f_frsize > 4 << 20
        return roomy and not space.f_flag & os.ST_NOEXEC and not set(place) & set(" :$")
    return False


def _is_public(place: Path) -> bool:
    return all(folder.stat().st_mode & 0o001 for folder in (place, *place.parents))


def _environment(pid: int) -> bytes:
    """In the middle of an exec it reads as empty, and the shim isn't mapped either."""
    deadline = time.monotonic() + _EXEC_SECONDS
    while not (variables := Path(f"/proc/{pid}/environ").read_bytes()):
        if procfs.is_dying(pid) or time.monotonic() > deadline:
            break
        time.sleep(0.001)
    return variables
