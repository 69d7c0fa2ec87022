"""Examines each process as its code changes, and has its probes linked before that code runs."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bpfsee.binaries.modules import Module, Modules
from bpfsee.engines.probes.collector import Collector, Trace
from bpfsee.engines.probes.following.holds import Holds
from bpfsee.engines.probes.following.hooks import Hooks
from bpfsee.engines.probes.following.images import Image, News
from bpfsee.engines.probes.following.starts import Starts
from bpfsee.engines.probes.following.waitlist import Waitlist
from bpfsee.engines.probes.kernel.inodes import probed_inode
from bpfsee.engines.probes.kernel.shared import Event, Hook
from bpfsee.processes import procfs

_CROWD = 2  # processes with links of their own


class Follower:
    def __init__(
        self, trace: Trace, collector: Collector[Any], catch_up: Callable[[], None]
    ) -> None:
        """`catch_up` takes in the processes that the kernel has announced."""
        self._trace, self._collector, self._catch_up = trace, collector, catch_up
        self._linker = trace.linker
        self._hooks = Hooks(trace.linker, collector.hooks)
        self._shares_loader = trace.target.everything or trace.target.allow_bystanders
        identify = functools.partial(probed_inode, trace.program)
        self._modules = Modules(trace.gaps, identify if self._shares_loader else None)
        is_launch = bool(trace.target.launch)
        self._holds = (
            Holds(trace.program, is_launch, self._shares_loader) if collector.hooks else None
        )
        self._held: collections.deque[News] = collections.deque()
        self._symbols: dict[int, list[Any]] = {}  # the keys that each owner has in the kernel
        self._unlinked = Waitlist(trace)
        self._unexamined: set[Image] = set()  # expected to stop at a hook
        self.starts = Starts(trace, self._modules, self._hooks, catch_up)

    def began(self, image: Image) -> None:
        if self._trace.stacks:
            self._trace.stacks.change_layout(0, image.layout)
        if not self._holds:
            return
        if image.origin == Event.FORK and (image.has_own_links or not image.is_examined):
            self._unlinked.add(image)
            if image.has_own_links and not self._trace.target.launch:
                self.mark_late(image)
        elif not image.is_examined:
            is_shared = self._shares_loader or self.starts.has_own_loader
            if image.origin == Event.EXEC and (is_shared or self._linker.has_own_links(image)):
                self._unexamined.add(image)
            else:
                self._unlinked.add(image)

    def queue_hold(self, news: News) -> None:
        self._held.append(news)
        assert self._holds
        self._holds.mind_crowd(len(self._held))
        if self._linker.owners >= _CROWD:
            self._holds.park_long_holds()

    def serve(self) -> None:
        """Held threads first, and then the processes that are running without their probes."""
        if not (holds := self._holds):
            return
        holds.mind_crowd(len(self._held))
        while self._held:
            holds.mind_crowd(len(self._held))
            news = self._held.popleft()
            release = functools.partial(holds.release, news)
            try:
                image = self._trace.images.get(news.image)
                needs_thread = news.detail in (Hook.EXIT, Hook.FORK)
                if image and image.is_alive and (not needs_thread or holds.is_waiting(news)):
                    self._at_hook(image, news, release)
            finally:
                release()
        holds.resume()
        for image in self._unlinked.take_turns():
            self._examine_running(image)
        for image in self._unlinked.pass_over():
            self.mark_late(image)

    def hold_expired(self, image: Image, news: News) -> None:
        if news.detail in (Hook.START, Hook.LOADER, Hook.SYMBOL):
            self.mark_late(image)

    def _dequeue(self, image: Image) -> None:
        self._unlinked.discard(image)
        self._unexamined.discard(image)

    def tick(self) -> None:
        """Catches programs whose start has no hook after all, and changes that no event tells."""
        self._drop_rewritten()
        for image in list(self._unexamined):
            code = self._modules.mapped_by(procfs.live_thread(image.pid) or image.pid)
            if not any(self._will_stop_in(module, image) for module, *_ in code):
                self._examine_running(image)

    def _will_stop_in(self, module: Module, image: Image) -> bool:
        hooks = self._linker.hooks_from_start(module, image)
        first = Hook.LOADER if module.is_loader else Hook.START
        return any(cookie & 0xFF in (first, Hook.START) for _, cookie in hooks)

    def _at_hook(self, image: Image, news: News, release: Callable[[], None]) -> None:
        if news.detail == Hook.CATCH_UP:
            return  # news is served in order, so that is done
        if news.detail == Hook.EXIT:
            self._collector.exiting(image, news.tid, release)
        elif news.detail == Hook.SYMBOL:
            self._look_up(image, news)
        elif news.detail != Hook.FORK:
            self.examine(image)
        else:
            assert self._holds
            with self._holds.forked_child(news) as pid:
                self._catch_up()
                if child := self._trace.images.of_pid(pid):
                    self.examine(child)

    def _look_up(self, image: Image, news: News) -> None:
        symbols = self._trace.program["symbols"]
        asked = np.frombuffer(news.path, symbols.key, 1)
        name = asked["name"].tobytes().partition(b"\0")[0]
        names = [name, *map(str.encode, self._collector.looked_up(name.decode(errors="replace")))]
        self._link(image)
        keys = asked.repeat(len(names))
        width = keys["name"].shape[1]
        keys["name"] = np.array(names, f"S{width}").view(np.uint8).reshape(-1, width)
        with contextlib.suppress(OSError):  # if the map is full, it will ask again
            self._symbols.setdefault(int(keys["owner"][0]), []).append(keys)
            symbols.put_many(keys, np.ones(len(keys), np.uint8))

    def thread_ended(self, image: Image, new_owner: int) -> None:
        """The thread that any links of its own were bound to."""
        had_links = self._linker.has_own_links(image)
        self._drop(image.owner)
        image.owner = new_owner
        # The rest follow at once if the process is exiting, or one is in exec: nothing is missed.
        is_leaving = self._linker.has_thread_hooks(image.pid)
        if (
            had_links
            and not is_leaving
            and not all(map(procfs.is_dying, procfs.threads(image.pid)))
        ):
            if self._holds:
                self._holds.park_long_holds()  # it needs perf events now
            self._collector.lost_track(image)
            self.mark_late(image)
            self._unlinked.add(image)

    def ended(self, image: Image, successor: Image | None) -> None:
        is_missed = image in self._unlinked or not image.is_examined
        if is_missed and image.pid not in self.starts.unreadable:
            self.mark_late(image)
        if successor is None:
            self.starts.unreadable.discard(image.pid)
            self._linker.drop_thread_hooks(image.pid)
        self._dequeue(image)
        if successor is None or successor.owner != image.owner:
            self._drop(image.owner)
        if successor and successor.origin == Event.EXEC:
            successor.is_named_late = image.is_named_late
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
                    count=int(not image.is_named_late),
                )
                image.is_named_late = True

    def examine(self, image: Image) -> bool:
        """Whether anything had to be linked."""
        tid = procfs.live_thread(image.pid) or image.pid
        code = self._modules.mapped_by(tid)
        if not code:
            return False
        if code != image.code:
            self._drop_rewritten()
            if not image.code:
                self._linker.drop_thread_hooks(image.pid)
            if image.origin == Event.EXEC:
                fresh = {each.module for each in code}.difference(image.modules)
                self._trace.delay_ns += self._linker.mapping_cost_ns(fresh)
            image.code = code
            image.real_exe = image.real_exe or procfs.executable(image.pid)
            if stacks := self._trace.stacks:
                old, image.layout = image.layout, stacks.new_layout(code, tid, image.layout)
                stacks.change_layout(old, image.layout)
            self._collector.notice(image)
        image.is_examined = True
        self._dequeue(image)
        return self._link(image)

    def _link(self, image: Image) -> bool:
        modules = image.modules
        is_probed = self._trace.target.launch or self._trace.images.is_reported(image)
        linked = [
            self._linker.probe(module, image, self._collector.probes(module))
            for module in (modules if is_probed else ())
        ]
        if self._trace.target.launch and self._linker.has_own_links(image):
            self._hooks.kinds.add(Hook.FORK)
        linked += [self._hooks.place(module, image) for module in modules]
        image.has_own_links = self._linker.has_own_links(image)
        tid = self._linker.linked_thread(image)
        self._trace.images.publish(image, tid)
        if tid not in (0, image.pid) and not procfs.has_memory(tid):  # too soon to be announced
            self.thread_ended(image, image.owner)
        return any(linked)

    def _drop(self, owner: int) -> None:
        self._linker.drop(owner)
        for keys in self._symbols.pop(owner, ()):
            self._trace.program["symbols"].delete_many(keys)

    def _drop_rewritten(self) -> None:
        """A file's probes stay on it, where they would now break whichever code is there."""
        for module in self._linker.modules:
            if module.elf.was_rewritten():
                self._linker.drop_module(module)
                for image in self._trace.images:
                    if module in image.modules:
                        self.mark_late(image)

    def calm_down(self) -> None:
        if self._holds:
            self._holds.calm_down()

    def close(self) -> None:
        self.starts.close()
        if self._holds:
            self._holds.close()
        for module in self._modules:
            module.close()

    def _examine_running(self, image: Image) -> None:
        self._dequeue(image)
        if self.examine(image):
            self.examine(image)  # it may have loaded more before the hooks were in
        has_gone = image.has_own_links and not self._linker.has_own_links(image)
        if has_gone or self._linker.was_linked_after_start(image):
            self.mark_late(image)
