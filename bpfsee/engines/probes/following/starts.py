"""Has every program of a launched command stop at its first instruction."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

from bpfsee.binaries.elf import ElfError, open_elf
from bpfsee.binaries.modules import Modules
from bpfsee.engines.probes.collector import Trace
from bpfsee.engines.probes.following.hooks import Hooks
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.following.mounts import MountWatch
from bpfsee.processes import procfs
from bpfsee.processes.copies import SYSTEM_LOADER, mount_copies, system_library
from bpfsee.processes.execs import ExecWatch
from bpfsee.processes.launch import Child


class Starts:
    def __init__(
        self,
        trace: Trace,
        modules: Modules,
        hooks: Hooks,
        catch_up: Callable[[], None],
    ) -> None:
        self._trace, self._modules, self._hooks = trace, modules, hooks
        self._catch_up = catch_up
        self._mounts: MountWatch | None = None
        self.execs: ExecWatch | None = None
        self.has_own_loader = False
        self.unreadable: set[int] = set()  # processes whose program is a gap already

    def prepare(self, child: Child, image: Image, libraries: Iterable[str]) -> None:
        system_files = [os.path.realpath(SYSTEM_LOADER), *map(system_library, libraries)]
        if not self._hooks.kinds:
            self._load_ahead([os.path.realpath(child.executable), *system_files])
            return
        if child.has_private_mounts:
            self._cover(system_files, child, image)
            self._mounts = MountWatch(child.pid)
            with contextlib.suppress(OSError):
                self.execs = ExecWatch(child.pid)
        # For where there is no watch, or it doesn't cover the command's file system.
        path = _first_to_run(child)
        with contextlib.suppress(ElfError):
            first = open_elf(f"/proc/{child.pid}/root{path}")
            self._hook(image, first.fd, path, image.pid)
        image.is_examined = True

    def admit_execs(self) -> None:
        assert self.execs
        images, began_ns = self._trace.images, time.monotonic_ns()
        for tid, fd in self.execs.waiting():
            self._catch_up()
            pid = tid if images.of_pid(tid) else int(procfs.status(tid, "Tgid") or 0)
            if image := images.of_pid(pid):
                path = procfs.as_seen_by(tid, os.readlink(f"/proc/self/fd/{fd}"))
                with contextlib.suppress(OSError, ElfError):
                    self._hook(image, fd, path, tid)
                if path in self._modules.unreadable:
                    self.unreadable.add(pid)
        self._trace.delay_ns += time.monotonic_ns() - began_ns

    def note_mounts(self) -> None:
        for folder in self._mounts.added() if self._mounts else ():
            self._trace.gaps.add(
                "the command made mounts that only it could see",
                "It has a mount namespace of its own. Attach with -p instead.",
                name=folder,
                incomplete=False,
            )

    def close(self) -> None:
        if self._mounts:
            self._mounts.close()

    def _cover(self, paths: list[str], child: Child, image: Image) -> None:
        for path, fd in mount_copies(child.pid, paths).items():
            module = self._modules.of_file(fd, path)
            os.close(fd)
            module.is_private_copy = True
            if module.is_loader:
                self.has_own_loader = True
                self._hooks.place(module, image)

    def _load_ahead(self, paths: list[str]) -> None:
        """With no hook to hold the command, what is loaded later is missed meanwhile."""
        for path in paths:
            with contextlib.suppress(ElfError):
                elf = open_elf(path)
                if self._trace.stacks:
                    self._trace.stacks.number_of(self._modules.of_file(elf.fd, path))

    def _hook(self, image: Image, fd: int, path: str, tid: int) -> None:
        self._hooks.place_start(self._modules.of_file(fd, path), image, tid)


def _first_to_run(child: Child) -> str:
    """The command, or the loader that it names."""
    try:
        interpreter = open_elf(child.executable).interpreter
    except ElfError:  # a script, most likely
        interpreter = SYSTEM_LOADER
    return os.path.realpath(interpreter or child.executable)
