"""The folder from which one run at a time loads the shim and its state.

Any user can use the files, but only the run's processes know where they are.
"""

import ctypes
import mmap
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from bpfsee.errors import BpfseeError
from bpfsee.faults.janitor import janitor
from bpfsee.faults.layout import Option
from bpfsee.faults.plan import FaultPlan
from bpfsee.faults.shim import RUN_NAME, shim_path
from bpfsee.faults.state import SharedState
from bpfsee.faults.survivors import Survivors
from bpfsee.processes.launch import Launch, caller_environment
from bpfsee.processes.selection import ProcessFilter

_LINEAGE_VARIABLE = "BPFSEE_LINEAGE"
_LEAST_ROOM = 4 << 20
_LOADING_SECONDS = 0.5  # for a program that is about to load the shim


class Stage:
    """A context manager. If bpfsee dies, the faults stop, and `trials` are killed."""

    def __init__(self, *, trials: bool = False) -> None:
        library = shim_path()
        self._trials = trials
        self._folder = _place() / f"bpfsee-{os.urandom(8).hex()}"
        self._shim = self._folder / os.urandom(12).hex() / RUN_NAME
        self._state_path = f"{self._shim}.state"
        self._state: SharedState | None = None
        self._survivors = Survivors(str(self._shim))
        self._group = ctypes.c_int.from_buffer(mmap.mmap(-1, 4))  # the janitor shares it
        with ExitStack() as cleanup:
            cleanup.enter_context(janitor(self._tidy_after_death))
            cleanup.callback(self._remove)
            cleanup.callback(self._retire)
            for folder in (self._folder, self._shim.parent):
                folder.mkdir(0o700)
                folder.chmod(0o711)
            self._shim.write_bytes(library.read_bytes())
            self._shim.chmod(0o755)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> "Stage":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def arm(
        self, plan: FaultPlan, processes: ProcessFilter, options: Option | None = None
    ) -> SharedState:
        """A new file for each run, so that nothing left of an earlier one writes to it."""
        self._retire()
        try:
            self._state = SharedState(self._state_path, os.O_CREAT | os.O_EXCL)
            self._state.prepare(plan, processes, options or Option(0))
        except OSError as error:
            raise BpfseeError(
                f"can't keep the shim's counts in {self._folder.parent}: {error.strerror}."
            ) from None
        return self._state

    def preloaded(self, launch: Launch) -> Launch:
        """The shim goes first, so that it stands in front of a preloaded allocator too."""
        theirs = launch.env.get("LD_PRELOAD", caller_environment().get("LD_PRELOAD"))
        preload = f"{self._shim}:{theirs}" if theirs else str(self._shim)
        return replace(launch, env={**launch.env, "LD_PRELOAD": preload, _LINEAGE_VARIABLE: "1"})

    @contextmanager
    def running(self, group: int) -> Iterator[None]:
        """Within this, the process group dies with bpfsee."""
        self._group.value = group
        try:
            yield
        finally:
            self._group.value = 0

    def survivors(self) -> list[int]:
        return self._survivors.of(self._state) if self._state else []

    def is_running(self, pid: int) -> bool:
        return self._survivors.has(pid)

    def kill_survivors(self) -> None:
        """Also those that have left the session."""
        if self._state:
            self._survivors.kill(self._state)

    def _retire(self) -> None:
        state, self._state = self._state, None
        if state:
            state.end_faults()
            state.close()
            with suppress(FileNotFoundError):
                os.unlink(self._state_path)

    def _tidy_after_death(self) -> None:
        if self._group.value:
            with suppress(OSError):
                os.killpg(self._group.value, signal.SIGKILL)
        with suppress(OSError):
            state = SharedState(self._state_path)
            if self._trials:
                self._survivors.kill(state)
            else:
                state.end_faults()
                time.sleep(_LOADING_SECONDS)
        self._remove()

    def _remove(self) -> None:
        """By name, which works with no descriptor to spare."""
        for path in (self._state_path, self._shim):
            with suppress(OSError):
                os.unlink(path)
        for folder in (self._shim.parent, self._folder):
            with suppress(OSError):
                folder.rmdir()


def _place() -> Path:
    places = filter(None, ("/dev/shm", "/tmp", os.environ.get("TMPDIR"), "/var/tmp"))
    usable = list(filter(_can_preload_from, (Path(place).resolve() for place in places)))
    if not usable:
        raise BpfseeError(
            "no place for the fault shim: /dev/shm, /tmp and /var/tmp are full, read-only or "
            "noexec. Set TMPDIR to a folder whose path has no space or colon."
        )
    return max(usable, key=_is_public)


def _can_preload_from(place: Path) -> bool:
    if set(str(place)) & set(" :$") or not os.access(place, os.W_OK | os.X_OK):
        return False
    space = os.statvfs(place)
    has_inodes = not space.f_files or space.f_favail > 8
    roomy = space.f_bavail * space.f_frsize > _LEAST_ROOM and has_inodes
    return roomy and not space.f_flag & os.ST_NOEXEC


def _is_public(place: Path) -> bool:
    return all(folder.stat().st_mode & 0o001 for folder in (place, *place.parents))
