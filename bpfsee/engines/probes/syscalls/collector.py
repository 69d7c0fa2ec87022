"""Counts and times system calls, on the raw_syscalls tracepoints."""

import contextlib
import itertools
import os
import time
import timeit
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.owners import Owners
from bpfsee.analysis.syscalls import names
from bpfsee.analysis.syscalls.choice import Choice
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.engines.probes.collector import Collector, Insight, Trace
from bpfsee.engines.probes.following.images import Image, News
from bpfsee.engines.probes.kernel.clock import kernel_ns
from bpfsee.engines.probes.kernel.loading import SLEEPABLE
from bpfsee.engines.probes.kernel.shared import Event, Hook
from bpfsee.engines.probes.kernel.tracepoints import syscalls_need_perf
from bpfsee.engines.probes.syscalls.descriptors import Descriptors, descriptor_defines
from bpfsee.engines.probes.syscalls.roles import role_table
from bpfsee.engines.probes.syscalls.rows import Ratchet, syscall_rows
from bpfsee.engines.probes.syscalls.threads import MOST_PAST_THREADS, Threads
from bpfsee.engines.probes.tally import Tally
from bpfsee.errors import BpfseeError
from bpfsee.linux import syscall
from bpfsee.processes import procfs
from bpfsee.processes.running import cgroup_folder
from bpfsee.processes.target import Target
from bpfsee.results.common import Gap
from bpfsee.results.garbage import no_collections
from bpfsee.results.syscalls import SyscallsResult

_MEMBARRIER_GLOBAL = 1
_THREADS_BETWEEN_SWEEPS = 1024
_LEAST_COST_NS = 50


class SyscallsCollector(Collector[SyscallsResult]):
    source = "syscalls.c"
    hooks = (Hook.START, Hook.LOADER)

    def __init__(self, options: SyscallsOptions, target: Target) -> None:
        self._options, self._target = options, target
        self.insight = Insight.STACKS if options.stacks else Insight.NONE
        self.max_overhead = options.max_overhead or 0
        self._by_process = options.by_process or options.by_thread or target.is_open
        self._is_filtered = bool(target.processes.include or target.processes.exclude)
        self._by_image = self._by_process or self._is_filtered
        self._ratchet = Ratchet()
        self._last_records: NDArray[Any] | None = None
        self._swept_threads = 0

    def defines(self) -> dict[str, int]:
        options = self._options
        return {
            **names.MACROS,
            **descriptor_defines(),
            "THROUGH_PERF": syscalls_need_perf(),
            "TIMING": not options.count_only,
            "HISTOGRAM": options.histogram,
            "FILTER": bool(options.syscalls),
            "ONLY_FAILED": options.failed,
            "BY_IMAGE": self._by_image,
            "BY_THREAD": options.by_thread,
            "BY_FD": options.by_fd,
            "ENDS_AT_AN_EXIT": bool(self._target.pids or self._target.wait_all),
            "STACKS": options.stacks,
            "MAX_ROWS": options.max_rows,
            "MAX_STACKS": options.max_stacks,
        }

    def start(self, trace: Trace) -> None:
        super().start(trace)
        options, program = self._options, trace.program
        self._settings = program["settings"].share()
        choice = Choice(options.syscalls) if options.syscalls else None
        roles = role_table(program["roles"].value, choice, options.by_fd)
        program["roles"].put_many(np.arange(len(roles)), roles)

        owners = Owners(self._by_process, is_open_ended=not trace.target.launch)
        self._totals, self._unsplit = (
            Tally(program[name], trace.images, owners, maxima=["max_ns"])
            for name in ("totals", "unsplit")
        )
        self._threads = Threads(program["ended_threads"])
        self._descriptors = Descriptors(trace, owners) if options.by_fd else None
        self._attach()

    def began(self, image: Image) -> None:
        if image.origin == Event.EXEC and self._is_filtered:
            image.real_exe = _real_exe(image)
        if image.origin == Event.JOIN:
            now_ns = kernel_ns()
            self.trace.program["joined_ns"].put(image.number, now_ns)
            if not self.trace.began_ns:
                self._settings["began_ns"] = now_ns

    def ended(self, image: Image, news: News | None) -> None:
        if image.origin == Event.JOIN:
            self.trace.program["joined_ns"].delete(image.number)

    def retire(self, images: list[Image]) -> None:
        if not self._by_image:
            return
        if self._options.by_thread:
            self._threads.refresh()
        numbers = [image.number for image in images]
        self._totals.take_out("image", numbers, self._threads.merge_surplus)
        self._unsplit.retire(images)
        if self._descriptors:
            self._descriptors.retire(images)

    def tick(self) -> None:
        self._settings["has_all_members"] = True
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
            self._last_records = np.zeros(0, self.trace.program["record_layout"].value)
        else:
            _await_running_hooks()
            self._last_records = self._records()
            _await_running_hooks()

    @no_collections()
    def result(self) -> SyscallsResult:
        options, is_timed = self._options, not self._options.count_only
        # The tables come first: a count that moves there meanwhile is missed, and never doubled.
        counted = self._totals.rows(), self._unsplit.rows()
        records = self._records() if self._last_records is None else self._last_records
        if options.by_thread:
            self._threads.refresh()
        rows = syscall_rows(
            itertools.chain(*counted, self._totals.rows_of(records["key"], records["total"])),
            self._threads.name,
            self.trace.stacks,
            is_timed,
            options.histogram,
        )
        result = SyscallsResult(
            syscalls=self._ratchet.apply(rows) if self.trace.is_running else rows
        )
        if self._descriptors:
            self._descriptors.add_to(result, records, is_timed)
        self._add_remarks(result)
        return result

    def _attach(self) -> None:
        options, program = self._options, self.trace.program
        sees_entries = not options.count_only or options.stacks or options.by_fd
        before_ns = _call_ns()
        program.attach_tracepoint("signal_deliver", "on_signal")
        program.attach_syscalls("sys_exit", "on_leave")
        if sees_entries:
            program.attach_syscalls("sys_enter", "on_enter")
        else:
            program.attach_tracepoint("task_rename", "on_rename")
        # Turning bpfsee's own calls away takes the hooks about as long as counting would.
        self._settings["call_cost_ns"] = max(_call_ns() - before_ns, _LEAST_COST_NS)

    def _records(self) -> NDArray[Any]:
        """What the living threads haven't passed on yet, and the calls that they are in."""
        program, cgroup = self.trace.program, self.trace.target.cgroup
        layout = program["record_layout"].value
        flags = SLEEPABLE if self._options.stacks else 0
        records = np.frombuffer(program.visit_tasks("report_thread", flags), layout)
        if cgroup:  # a process that was moved out of it may be in any call by now
            with contextlib.suppress(BpfseeError):
                members = list(procfs.in_cgroup(cgroup_folder(cgroup)))
                is_open = records["key"]["what"] >> names.ERROR_SHIFT & 0xFFFF == names.BLOCKED
                records = records[~is_open | np.isin(records["pid"], members)]
        return records

    def _add_remarks(self, result: SyscallsResult) -> None:
        if count := int(self._settings["unsplit_calls"][0]):
            cause = "calls are counted without their thread or stack, as the table was full"
            result.gaps.append(Gap(cause, count, "Raise --max-rows."))
            result.complete = False
        if self._threads.has_merged:
            result.notes.append(
                f"Ended threads after the first {MOST_PAST_THREADS:,} share rows without a TID."
            )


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
