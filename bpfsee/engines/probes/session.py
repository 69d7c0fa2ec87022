"""One trace, from attaching to its last result."""

import collections
import contextlib
import os
import resource
import select
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Generic

import numpy as np

from bpfsee.engines.observer import Observer
from bpfsee.engines.probes.budget import Budget
from bpfsee.engines.probes.collector import Collector, Insight, R, Trace
from bpfsee.engines.probes.following.follower import Follower
from bpfsee.engines.probes.following.images import Image, Images, News
from bpfsee.engines.probes.following.linker import Linker
from bpfsee.engines.probes.following.mounts import is_made_to_mount
from bpfsee.engines.probes.kernel.costs import probe_costs
from bpfsee.engines.probes.kernel.program import Program
from bpfsee.engines.probes.kernel.shared import Event, Loss, Scope
from bpfsee.engines.probes.kernel.uprobes import Uprobes
from bpfsee.engines.probes.losses import LOSSES, SKIPPED
from bpfsee.engines.probes.members import Members
from bpfsee.engines.probes.stacks import Stacks
from bpfsee.processes.descriptor_limit import check_descriptor_limit
from bpfsee.processes.launch import Child
from bpfsee.processes.running import check_own_procfs
from bpfsee.processes.target import Target
from bpfsee.results.gaps import Gaps

_TICK_NS = 50_000_000
_RETIRE_AFTER_IMAGES = 128


class Session(Generic[R]):
    """A context manager. A command is forked on entry, while bpfsee is still small."""

    def __init__(self, collector: Collector[R], target: Target) -> None:
        self._collector, self._target = collector, target
        self._cleanup = contextlib.ExitStack()
        self._news: collections.deque[News] = collections.deque()
        self._ended: list[Image] = []
        self._follower: Follower | None = None
        self.child: Child | None = None

    def __enter__(self) -> "Session[R]":
        check_own_procfs()
        check_descriptor_limit()
        if launch := self._target.launch:
            has_uprobes = bool(self._collector.insight and self._collector.hooks)
            child = Child(replace(launch, private_mounts=has_uprobes))
            if child.has_private_mounts and is_made_to_mount(child.executable):
                child.close()
                child = Child(launch)
            self.child = self._cleanup.enter_context(child)
        self._members = Members(self._target, self.child)
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def run(self, observer: Observer[R] | None = None) -> R:
        with contextlib.ExitStack() as teardown:
            self._set_up(teardown)
            self._watch(observer or Observer())
            wall_ns = time.monotonic_ns() - self._trace.began_ns
            self._collector.finish()
            self._stop()
            self._catch_up()
            if self._follower:
                self._follower.calm_down()
                self._follower.starts.note_mounts()
            self._members.note_leftovers(self._trace)
            return self._result(wall_ns)

    def _set_up(self, teardown: contextlib.ExitStack) -> None:
        collector, target = self._collector, self._target
        teardown.enter_context(_room_to_work())
        scope = Scope.ALL if target.everything else Scope.CGROUP if target.cgroup else Scope.TREE
        defines = {**collector.defines(), "SCOPE": scope}
        program = teardown.enter_context(Program(collector.source, defines))
        self._uprobes = Uprobes(program)
        self._cleanup.callback(self._uprobes.finish)  # after the report, which it then overlaps

        program.run_once("learn_namespace")
        self._control = program["control"].share()
        self._control["tracer"] = os.getpid()
        gaps = Gaps()
        shares = target.everything or target.allow_bystanders
        trace = self._trace = Trace(
            target,
            program,
            Images(program, target.processes),
            Linker(program, self._uprobes, gaps, share_all=shares),
            gaps,
            stacks=None,
            costs=probe_costs(self._uprobes, "on_site") if collector.has_probes else None,
        )
        if collector.insight >= Insight.ADDRESSES:
            trace.stacks = Stacks(program, gaps, unwinds=collector.insight == Insight.STACKS)
            teardown.callback(trace.stacks.close)
        if collector.insight:
            self._follower = Follower(trace, collector, self._catch_up)
            teardown.callback(self._follower.close)
        teardown.callback(collector.close)
        teardown.callback(self._stop)

        layout = program["event_layout"].value
        program.read_ring("events", lambda record: self._news.append(News.parse(layout, record)))
        self._members.prepare(trace, uses_uprobes=bool(self._follower and collector.hooks))
        for moment in ("fork", "exec", "exit"):
            program.attach_tracepoint(f"sched_process_{moment}", f"on_{moment}", copies=3)
        collector.start(trace)
        self._take_in_present()

    def _take_in_present(self) -> None:
        """Counting begins only when all their probes are in."""
        follower = self._follower
        is_eager = self._collector.hooks or not self._target.is_open
        for image in self._members.enrol(self._trace):
            if follower and self.child:
                follower.starts.prepare(self.child, image, self._collector.libraries)
            elif follower and is_eager:
                follower.examine(image)
            self._began(image)
        self._control["armed"] = True
        self._catch_up()
        for image in self._members.enrol(self._trace):  # those that started meanwhile
            self._began(image)
        if follower and is_eager and not self.child:
            for image in self._trace.images:
                follower.examine(image)
        self._trace.began_ns = time.monotonic_ns()

    def _watch(self, observer: Observer[R]) -> None:
        trace, follower, began_ns = self._trace, self._follower, self._trace.began_ns
        sources = select.poll()
        sources.register(trace.program["events"].fd, select.POLLIN)
        execs = follower.starts.execs if follower else None
        if execs:
            sources.register(execs.fd, select.POLLIN)
        launched = None
        if self.child:
            sources.register(self.child, select.POLLIN)
            # In a thread, as its execve waits for this one to answer the watch.
            starter = ThreadPoolExecutor(1)
            launched = starter.submit(self.child.start)
            starter.shutdown(wait=False)
        observer.started()

        percent = self._collector.max_overhead
        budget = Budget(percent, began_ns) if percent else None
        interval_ns = int((observer.interval or 0) * 1e9)
        never = 1 << 63
        end_ns = began_ns + int(self._target.duration * 1e9) if self._target.duration else never
        update_ns = began_ns + interval_ns if interval_ns else never
        tick_ns = began_ns + _TICK_NS
        while True:
            wait_ns = min(end_ns, update_ns, tick_ns) - time.monotonic_ns()
            for fd, _ in sources.poll(max(wait_ns, 0) / 1e6):
                if follower and execs and fd == execs.fd:
                    follower.starts.admit_execs()
                elif self.child and fd == self.child.fileno():
                    sources.unregister(fd)
            self._serve()
            now_ns = time.monotonic_ns()
            if self._members.are_done(trace) or now_ns >= end_ns or observer.should_stop():
                break
            if now_ns >= tick_ns:
                self._tick()
                observer.progress(self._collector.progress)
                if budget and not self._stay_within(budget, now_ns):
                    break
                tick_ns = time.monotonic_ns() + _TICK_NS
            if now_ns >= update_ns:
                observer.update(self._result(now_ns - began_ns))
                update_ns += ((time.monotonic_ns() - update_ns) // interval_ns + 1) * interval_ns
        self._serve()
        if launched and self.child and self.child.poll():
            launched.result()

    def _serve(self) -> None:
        self._catch_up()
        if self._follower:
            self._follower.serve()

    def _catch_up(self) -> None:
        self._trace.program.consume()
        images, follower = self._trace.images, self._follower
        while self._news:
            news = self._news.popleft()
            if news.kind in (Event.JOIN, Event.FORK, Event.EXEC):
                before = images.of_pid(news.pid)
                image = images.begin(news)
                if before:
                    self._end(before, news, image)
                self._began(image)
            elif news.kind == Event.HOLD:
                assert follower
                follower.queue_hold(news)
            elif (known := images.get(news.image)) and known.is_alive:
                if news.kind in (Event.EXIT, Event.LEAVE):
                    self._end(known, news)
                elif follower and news.kind == Event.THREAD_EXIT:
                    follower.thread_ended(known, news.owner)
                elif follower and news.kind == Event.UNKNOWN_CODE:
                    follower.examine(known)
                elif follower:
                    follower.hold_expired(known, news)

    def _began(self, image: Image) -> None:
        if self._follower:
            self._follower.began(image)
        self._collector.began(image)

    def _end(self, image: Image, news: News | None, successor: Image | None = None) -> None:
        self._trace.images.end(image, news)
        if self._follower:
            self._follower.ended(image, successor)
        self._collector.ended(image, news)
        self._ended.append(image)

    def _tick(self) -> None:
        trace = self._trace
        if self._control["losses"][0, Loss.EVENT]:
            vanished = trace.images.vanished()
            self._catch_up()
            for image in vanished:
                if image.is_alive:
                    self._end(image, None)
        for image in self._members.newcomers(trace):
            self._began(image)
        if self._follower:
            self._follower.tick()
        self._collector.tick()
        if len(self._ended) >= _RETIRE_AFTER_IMAGES:
            ended, self._ended = self._ended, []
            self._collector.retire(ended)
            for image in ended:
                trace.images.forget(image)

    def _stay_within(self, budget: Budget, now_ns: int) -> bool:
        spent_ns = np.append(self._collector.overhead_ns(), self._trace.linker.spent_ns())
        overdraft = budget.overdraft(now_ns, spent_ns)
        if overdraft is None or self._collector.relieve(overdraft[0][1:], overdraft[1]):
            return True
        cause = f"the trace ended early, as it cost over {self._collector.max_overhead:g}%"
        self._trace.gaps.add(cause, "Raise --max-overhead, or turn it off with 0.")
        return False

    def _stop(self) -> None:
        """Probes come out in the background, while the result is put together."""
        self._control["armed"] = self._trace.is_running = False
        if self._follower and (execs := self._follower.starts.execs):
            self._follower.starts.execs = None
            self._uprobes.close_later([execs.fd])
        self._trace.linker.close()

    def _result(self, wall_ns: int) -> R:
        trace = self._trace
        result = self._collector.result()
        result.target, result.wall_ns = str(self._target), wall_ns
        result.engine = "probes"
        result.exit = self.child.poll() if self.child else None
        probes_ns = int(trace.linker.spent_ns().sum()) + int(self._control["held_ns"][0])
        result.overhead_ns = probes_ns + trace.delay_ns + self._collector.overhead_ns()
        losses = Gaps()
        for loss, count in enumerate(self._control["losses"][0].tolist()):
            if count:
                losses.add(*LOSSES[Loss(loss)], count=count, incomplete=loss != Loss.STACK_DEPTH)
        if skipped := trace.program.skipped_runs():
            losses.add(*SKIPPED, count=skipped)
        losses.add_to(result)
        trace.gaps.add_to(result)
        if trace.stacks:
            trace.stacks.add_gaps_to(result)
        return result


@contextlib.contextmanager
def _room_to_work() -> Iterator[None]:
    """Links take descriptors. And held threads spin, which must not crowd bpfsee out."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    niceness = os.getpriority(os.PRIO_PROCESS, 0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, min(niceness, -15))
    try:
        yield
    finally:
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
