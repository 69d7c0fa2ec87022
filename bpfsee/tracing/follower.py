"""Examines each process as its code changes, and has its probes linked before that code runs."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from bpfsee.binaries.elf import ElfError, open_elf
from bpfsee.kernel.shared import Event, Hook
from bpfsee.targets import procfs, ptrace
from bpfsee.targets.copies import SYSTEM_LOADER, mount_copies, system_library
from bpfsee.targets.execs import ExecWatch
from bpfsee.targets.launch import Child
from bpfsee.tracing.collector import Collector, Trace
from bpfsee.tracing.hooks import hook_sites
from bpfsee.tracing.images import Image, News
from bpfsee.tracing.modules import Module, Modules

_LONGEST_FORK_SECONDS = 2


class Follower:
    def __init__(
        self, trace: Trace, collector: Collector[Any], catch_up: Callable[[], None]
    ) -> None:
        """`catch_up` takes in the processes that the kernel has announced."""
        self._trace, self._collector, self._catch_up = trace, collector, catch_up
        self._linker = trace.linker
        self._modules = Modules(trace.gaps)
        self._hooks = set(collector.hooks)
        self._hook_sites = functools.cache(hook_sites)
        self._shares_loader = trace.target.everything or trace.target.allow_bystanders
        self._unlinked: set[Image] = set()  # running, and won't stop at a hook
        self._unexamined: set[Image] = set()  # expected to stop at one
        self.execs: ExecWatch | None = None

    def prepare_launch(self, child: Child, image: Image) -> None:
        if not self._hooks:
            self._load_ahead(child)
            return
        if child.has_private_mounts:
            for path, fd in mount_copies(child.pid, self._system_files()).items():
                module = self._modules.of_file(fd, path)
                os.close(fd)
                module.is_private_copy = True
                if module.is_loader:
                    self._shares_loader = True
                    self._hook(module, image)
            with contextlib.suppress(OSError):
                self.execs = ExecWatch(child.pid)
        # For where there is no watch, or it doesn't cover the command's file system.
        path = _first_to_run(child)
        with contextlib.suppress(ElfError):
            first = open_elf(f"/proc/{child.pid}/root{path}")
            self._hook_start(image, first.fd, path)
        image.is_examined = True

    def _load_ahead(self, child: Child) -> None:
        """With no hook to hold the command, what is loaded later is missed meanwhile."""
        for path in map(os.path.realpath, (child.executable, *self._system_files())):
            with contextlib.suppress(ElfError):
                elf = open_elf(path)
                if self._trace.stacks:
                    self._trace.stacks.number_of(self._modules.of_file(elf.fd, path))

    def _system_files(self) -> list[str]:
        return [os.path.realpath(SYSTEM_LOADER), *map(system_library, self._collector.libraries)]

    def admit_execs(self) -> None:
        assert self.execs
        for pid, fd in self.execs.waiting():
            self._catch_up()
            if image := self._trace.images.of_pid(pid):
                with contextlib.suppress(OSError, ElfError):
                    self._hook_start(image, fd, os.readlink(f"/proc/self/fd/{fd}"))

    def began(self, image: Image) -> None:
        if self._trace.stacks:
            self._trace.stacks.change_layout(0, image.layout)
        if not self._hooks:
            return
        if image.origin == Event.FORK and (image.has_own_links or not image.is_examined):
            self._unlinked.add(image)
        elif not image.is_examined:
            has_hooks = self._shares_loader or self._linker.has_own_links(image)
            will_stop = image.origin == Event.EXEC and has_hooks
            (self._unexamined if will_stop else self._unlinked).add(image)

    def link_newcomers(self) -> None:
        """For processes that won't stop at a hook by themselves. They are running meanwhile."""
        while self._unlinked:
            self._examine_running(self._unlinked.pop())

    def tick(self) -> None:
        """Catches programs whose start has no hook after all."""
        for image in list(self._unexamined):
            code = self._modules.mapped_by(procfs.live_thread(image.pid) or image.pid)
            if not any(self._will_stop_in(module, image) for module, *_ in code):
                self._examine_running(image)

    def _will_stop_in(self, module: Module, image: Image) -> bool:
        hooks = self._linker.hooks_on(module, image)
        first = Hook.LOADER if module.is_loader else Hook.START
        return any(cookie & 0xFF in (first, Hook.START) for _, cookie in hooks)

    def held(self, image: Image, news: News, release: Callable[[], None]) -> None:
        if news.detail == Hook.EXIT:
            self._collector.exiting(image, news.tid, release)
        elif news.detail == Hook.SYMBOL:
            symbols = self._trace.program["symbols"]
            symbol = np.frombuffer(news.path, symbols.key, 1)[0]
            name = symbol["name"].tobytes().partition(b"\0")[0]
            self._collector.looked_up(name.decode(errors="replace"))
            self._link(image)
            with contextlib.suppress(OSError):  # if the map is full, it will ask again
                symbols.put(symbol, 1)
        elif news.detail != Hook.FORK:
            self.examine(image, news.tid)
        else:
            with ptrace.forked_child(news.tid, release, _LONGEST_FORK_SECONDS) as pid:
                self._catch_up()
                if child := self._trace.images.of_pid(pid):
                    self._unlinked.discard(child)
                    self.examine(child)

    def thread_ended(self, image: Image, tid: int) -> None:
        if self._linker.is_bound_to(image, tid):
            self._linker.drop(image.owner)
            # The rest follow at once if the process is exiting, and then nothing was missed.
            if not all(map(procfs.is_dying, procfs.threads(image.pid))):
                self._collector.lost_track(image)
                self._examine_running(image)

    def ended(self, image: Image, successor: Image | None) -> None:
        if image in self._unlinked or not image.is_examined:
            self.mark_late(image)
        self._unlinked.discard(image)
        self._unexamined.discard(image)
        if successor is None or successor.owner != image.owner:
            self._linker.drop(image.owner)
        if self._trace.stacks:
            self._trace.stacks.change_layout(image.layout, 0)

    def mark_late(self, image: Image) -> None:
        if self._collector.has_probes and not image.is_late:
            image.is_late = True
            if self._trace.images.is_reported(image):
                self._trace.gaps.add(
                    "processes ran for a while before their probes were in place",
                    "Their figures are lower bounds. `-- COMMAND` sees a process tree whole.",
                    name=image.comm,
                )

    def examine(self, image: Image, tid: int = 0) -> bool:
        """Whether anything had to be linked."""
        tid = tid or procfs.live_thread(image.pid) or image.pid
        code = self._modules.mapped_by(tid)
        if not code:
            return False
        if code != image.code:
            image.code = code
            image.real_exe = image.real_exe or procfs.executable(image.pid)
            if stacks := self._trace.stacks:
                old, image.layout = image.layout, stacks.new_layout(code)
                stacks.change_layout(old, image.layout)
            self._mind_debuggers(image)
            self._collector.notice(image)
        image.is_examined = True
        self._unexamined.discard(image)
        return self._link(image)

    def _link(self, image: Image) -> bool:
        modules = image.modules
        linked = [self._linker.probe(each, image, self._collector.probes(each)) for each in modules]
        if self._trace.target.launch and self._linker.has_own_links(image):
            self._hooks.add(Hook.FORK)
        linked += [self._hook(module, image) for module in modules]
        image.has_own_links = self._linker.has_own_links(image)
        self._trace.images.publish(image)
        return any(linked)

    def close(self) -> None:
        for module in self._modules:
            module.save()

    def _examine_running(self, image: Image) -> None:
        missed_some = image.is_alive and self.examine(image)
        if missed_some:
            self.examine(image)  # it may have loaded more before the hooks were in
        was_there_first = not self._trace.began_ns
        has_gone = image.has_own_links and not self._linker.has_own_links(image)
        if (missed_some or has_gone) and not was_there_first:
            self.mark_late(image)

    def _hook(self, module: Module, image: Image) -> bool:
        sites = [site for hook in self._hooks for site in self._hook_sites(module, hook)]
        return self._linker.hook(module, image, sites)

    def _hook_start(self, image: Image, fd: int, path: str) -> None:
        module = self._modules.of_file(fd, path)
        if not module.is_private_copy:
            self._linker.hook(module, image, self._hook_sites(module, Hook.START))

    def _mind_debuggers(self, image: Image) -> None:
        """A debugger would see return probes in its backtraces, and strace their system calls."""
        trace = self._trace
        if not self._collector.has_probes or trace.avoids_return_probes:
            return
        programs = [m for m in image.modules if m.elf.path == image.real_exe]
        is_debugged = image.origin == Event.JOIN and procfs.status(image.pid, "TracerPid") != "0"
        if is_debugged or any("ptrace" in program.elf.imports for program in programs):
            trace.avoids_return_probes = True
            self._linker.swap_probes(self._collector.probes)


def _first_to_run(child: Child) -> str:
    """The command, or the loader that it names."""
    try:
        interpreter = open_elf(child.executable).interpreter
    except ElfError:  # a script, most likely
        interpreter = SYSTEM_LOADER
    return os.path.realpath(interpreter or child.executable)
