"""Counts and times system calls, on the raw_syscalls tracepoints."""

import contextlib
import itertools
import os
import time
import timeit
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.owners import Owner, Owners
from bpfsee.analysis.syscalls.choice import Choice
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.analysis.syscalls.records import (
    STRUCTS,
    Count,
    Details,
    OpenCall,
    PathCount,
    Records,
    Traffic,
)
from bpfsee.analysis.syscalls.report import Analysis
from bpfsee.analysis.syscalls.roles import role_table
from bpfsee.analysis.syscalls.single_calls import Clock
from bpfsee.engines.probes.collector import Collector, Insight, Trace
from bpfsee.engines.probes.following.images import Image, ProcessEvent
from bpfsee.engines.probes.kernel.clock import kernel_ns
from bpfsee.engines.probes.kernel.loading import SLEEPABLE
from bpfsee.engines.probes.kernel.shared import Event
from bpfsee.engines.probes.kernel.tracepoints import syscalls_need_perf
from bpfsee.engines.probes.syscalls.threads import Threads
from bpfsee.engines.probes.tally import Tally
from bpfsee.engines.syscall_details import SocketCompleter, details_of
from bpfsee.errors import BpfseeError
from bpfsee.linux import syscall
from bpfsee.processes import procfs
from bpfsee.processes.running import cgroup_folder
from bpfsee.processes.target import Target
from bpfsee.results.syscalls import SyscallsResult

_MEMBARRIER_GLOBAL = 1
_THREADS_BETWEEN_SWEEPS = 1024
_LEAST_COST_NS = 50


class _Look(NamedTuple):
    """What the living threads had to tell at one moment."""

    pending: NDArray[Any]  # counts that they haven't passed on yet
    open_calls: list[OpenCall]
    details: dict[int, Details]
    wall_ns: int


class SyscallsCollector(Collector[SyscallsResult]):
    source = "syscalls.c"

    def __init__(self, options: SyscallsOptions, target: Target) -> None:
        self._options, self._target = options, target
        self.insight = Insight.STACKS if options.walks_stacks else Insight.NONE
        self.max_overhead = options.max_overhead or 0
        self._by_process = options.by_process or options.by_thread
        self._is_filtered = target.processes.is_selective
        self._by_image = self._by_process or self._is_filtered or target.is_open
        self._analysis = Analysis(options)
        self._sockets = SocketCompleter(self._analysis.subjects)
        self._slow_calls: list[Any] = []  # They wait here until their subjects' names have come.
        self._last_look: _Look | None = None
        self._swept_threads = 0

    def defines(self) -> dict[str, int]:
        options = self._options
        return {
            "THROUGH_PERF": syscalls_need_perf(),
            "TIMING": not options.count_only,
            "HISTOGRAM": options.histogram,
            "FILTER": bool(options.syscalls),
            "ONLY_FAILED": options.failed,
            "BY_IMAGE": self._by_image,
            "BY_THREAD": options.by_thread,
            "BY_FD": options.by_fd,
            "BY_PATH": options.lists_paths,
            "LISTS_SLOW": options.slower_than is not None,
            "ENDS_AT_AN_EXIT": bool(self._target.pids or self._target.wait_all),
            "STACKS": options.stacks,
            "WALKS": options.walks_stacks,
            "MAX_ROWS": options.max_rows,
            "MAX_STACKS": options.max_stacks,
        }

    def start(self, trace: Trace) -> None:
        super().start(trace)
        options, program = self._options, trace.program
        self._settings = program["settings"].share()
        choice = Choice(options.syscalls) if options.syscalls else None
        roles = np.frombuffer(role_table(choice), program["roles"].value)
        program["roles"].put_many(np.arange(len(roles)), roles)

        self._owners = Owners(self._by_process, not trace.target.launch, trace.target.is_open)

        def tallies(*names: str, is_used: bool = True) -> list[Tally]:
            used = names if is_used else ()
            return [Tally(program[name], trace.images, self._owners, ["max_ns"]) for name in used]

        self._totals, self._unsplit = tallies("totals", "unsplit")
        self._traffic = tallies("traffic", "other_traffic", is_used=options.by_fd)
        self._paths = tallies("paths", "other_paths", is_used=options.lists_paths)
        self._threads = Threads(program["ended_threads"])
        program.read_ring("names", self._analysis.subjects.receive)
        if options.slower_than_ns is not None:
            self._settings["slower_than_ns"] = options.slower_than_ns
            parse = STRUCTS["slow_call"].from_buffer_copy
            program.read_ring("slow_calls", lambda record: self._slow_calls.append(parse(record)))
        self._attach()

    def began(self, image: Image) -> None:
        if image.origin == Event.EXEC and self._is_filtered:
            image.real_exe = _real_exe(image)
        if image.origin == Event.JOIN:
            now_ns = kernel_ns()
            self.trace.program["joined_ns"].put(image.number, now_ns)
            if not self.trace.began_ns:
                self._settings["began_ns"] = now_ns

    def ended(self, image: Image, event: ProcessEvent | None) -> None:
        if image.origin == Event.JOIN:
            self.trace.program["joined_ns"].delete(image.number)

    def retire(self, images: list[Image]) -> None:
        if not self._by_image:
            return
        if self._options.by_thread:
            self._threads.refresh()
        numbers = [image.number for image in images]
        self._totals.take_out("image", numbers, self._threads.merge_surplus)
        for tally in (self._unsplit, *self._traffic, *self._paths):
            tally.retire(images)

    def tick(self) -> None:
        self._settings["has_all_members"] = True
        self._pass_slow_calls_on()
        ended = int(self._settings["ended_threads"][0])
        if ended - self._swept_threads >= _THREADS_BETWEEN_SWEEPS:
            self._swept_threads = ended
            self._totals.take_out("tid", self._threads.gone(), self._threads.merge_surplus)

    def overhead_ns(self) -> int:
        return int(self._settings["cost_ns"][0])

    def progress(self) -> str:
        return f"{self._settings['calls'][0]:,} system calls"

    def finish(self) -> None:
        self._settings["stopped_ns"] = kernel_ns()
        target = self.trace.target
        if target.launch and not target.wait_all and not len(self.trace.images):
            nothing = np.zeros(0, self.trace.program["record_layout"].value)
            self._last_look = _Look(nothing, [], {}, 0)
        else:
            _await_running_hooks()
            self._last_look = self._look_at_threads()
            _await_running_hooks()

    def result(self) -> SyscallsResult:
        trace = self.trace
        # The tables come first: a count that moves there meanwhile is missed, and never doubled.
        counted = [self._totals.rows(), self._unsplit.rows()]
        traffic, paths = ([each.rows() for each in kind] for kind in (self._traffic, self._paths))
        pending, open_calls, details, wall_ns = self._last_look or self._look_at_threads()
        counted.append(self._totals.rows_of(pending["key"], pending["total"]))
        trace.program.consume()
        self._pass_slow_calls_on()
        if self._options.by_fd:
            self._sockets.complete([image.pid for image in trace.images], trace.is_running)
        if self._options.by_thread:
            self._threads.refresh()
        records = Records(
            counts=(Count(o, *key, **sums) for o, key, sums in itertools.chain(*counted)),
            traffic=(Traffic(o, key[1], **sums) for o, key, sums in itertools.chain(*traffic)),
            paths=(
                PathCount(o, key[1], key[2], sums["count"])
                for o, key, sums in itertools.chain(*paths)
            ),
            open_calls=open_calls,
            details=details,
            wall_ns=wall_ns,
            name_thread=self._threads.name,
            unsplit_calls=int(self._settings["unsplit_calls"][0]),
            unsent_slow_calls=int(self._settings["unsent_slow_calls"][0]),
            has_merged_threads=self._threads.has_merged,
        )
        if trace.stacks:
            records.name_stacks = trace.stacks.named
        if self._options.by_fd:
            records.has_merged_subjects = bool(trace.program["naming"].share()["merged"][0])
        return self._analysis.result(records, trace.is_running)

    def _attach(self) -> None:
        options, program = self._options, self.trace.program
        sees_entries = not options.count_only or options.stacks or options.by_fd
        sees_entries |= options.by_path and not options.failed
        before_ns = _call_ns()
        program.attach_tracepoint("signal_deliver", "on_signal")
        program.attach_syscalls("sys_exit", "on_leave")
        if sees_entries:
            program.attach_syscalls("sys_enter", "on_enter")
        else:
            program.attach_tracepoint("task_rename", "on_rename")
        if (options.by_path or options.slower_than is not None) and not options.failed:
            program.attach_tracepoint("sched_process_exec", "on_new_program")
        # Turning bpfsee's own calls away takes the hooks about as long as counting would.
        self._settings["call_cost_ns"] = max(_call_ns() - before_ns, _LEAST_COST_NS)

    def _pass_slow_calls_on(self) -> None:
        analysis, images = self._analysis, self.trace.images
        if not analysis.clock.unix_ns:
            age_ns = time.monotonic_ns() - self.trace.began_ns
            analysis.clock = Clock(kernel_ns() - age_ns, time.time_ns() - age_ns)
        for record in self._slow_calls:
            image = images.get(record.image)
            if images.is_reported(image) if image else not self._is_filtered:
                analysis.add_slow_call(record)
        self._slow_calls.clear()
        self._settings["unread_slow_calls"] = 0
        self._settings["least_kept_ns"] = analysis.slow_calls.least_kept_ns()

    def _look_at_threads(self) -> _Look:
        program, cgroup = self.trace.program, self.trace.target.cgroup
        flags = SLEEPABLE if self._options.walks_stacks else 0
        written = program.visit_tasks("report_thread", flags)
        wall_ns = time.monotonic_ns() - self.trace.began_ns
        records = np.frombuffer(written, program["record_layout"].value)
        open_calls = list(self._open_calls(records[records["tid"] != 0]))
        if cgroup:  # A process that was moved out of it may be in any call by now.
            with contextlib.suppress(BpfseeError):
                members = set(procfs.in_cgroup(cgroup_folder(cgroup)))
                open_calls = [call for call in open_calls if call.pid in members]
        details = details_of(open_calls)
        return _Look(records[records["tid"] == 0], open_calls, details, wall_ns)

    def _open_calls(self, records: NDArray[Any]) -> Iterator[OpenCall]:
        for (number, _, what, stack), (_, ns, _), descriptors, pid, tid in records.tolist():
            image = self.trace.images.get(number)
            if not image or self.trace.images.is_reported(image):
                owner = self._owners.of(image) if image else Owner()
                yield OpenCall(owner, pid, tid, what, stack, ns, tuple(descriptors.tolist()))


def _real_exe(image: Image) -> str:
    """Nothing holds a process here, so it may have ended or run another program by now."""
    running = procfs.executable(image.pid)
    if running and procfs.comm(image.pid) == image.comm:
        return running
    return os.path.realpath(image.exe) if os.path.isabs(image.exe) else ""


def _call_ns() -> float:
    """How long a trivial system call takes just now."""
    calls = 200
    return min(timeit.repeat(os.getppid, number=calls, repeat=10)) / calls * 1e9


def _await_running_hooks() -> None:
    """This waits for an RCU grace period, which no run of a BPF program outlasts."""
    try:
        syscall("membarrier", _MEMBARRIER_GLOBAL, 0, 0)
    except OSError:  # kernels with nohz_full refuse
        time.sleep(0.02)
