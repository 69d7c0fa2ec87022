"""Turns the supervisor's answers into the records that the analysis takes."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bpfsee.analysis.owners import Owner, Owners
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.analysis.syscalls.records import Count, OpenCall, PathCount, Records, Traffic
from bpfsee.analysis.syscalls.report import Analysis
from bpfsee.engines.ptrace.exchange import Answer
from bpfsee.engines.syscall_details import SocketCompleter, details_of
from bpfsee.layouts import read_layouts
from bpfsee.processes import procfs
from bpfsee.processes.mappings import DELETED
from bpfsee.processes.selection import ProcessFilter
from bpfsee.results.gaps import Gaps
from bpfsee.results.syscalls import SyscallsResult

if TYPE_CHECKING:
    from bpfsee.engines.ptrace.stacks import Stacks

_USUAL_STOP_NS = 10_000
_AS_ROOT = "As root, bpfsee needs no ptrace."
_WITHOUT_E = "Leave -e out, or run bpfsee as root."
# Each `enum trouble`, with its advice and whether calls were missed.
_TROUBLES = {
    "LET_GO_FOR_DEBUGGER": (
        "threads were let go, as a debugger or a sanitizer asked for them",
        _AS_ROOT,
        True,
    ),
    "LET_GO_FOR_RIGHTS": (
        "threads were let go, as they ran a program that raises its rights",
        _AS_ROOT,
        True,
    ),
    "DEBUGGER_REFUSED": ("a debugger or a sanitizer could not have its threads", _WITHOUT_E, False),
    "RIGHTS_REFUSED": ("a program that raises its rights ran without them", _WITHOUT_E, False),
    "FILTER_SHARED": (
        "calls that a program's own seccomp filter refused may be missing",
        _WITHOUT_E,
        True,
    ),
}


@dataclass
class _Image:
    pid: int
    comm: str
    exe: str  # as execve was given it
    real_exe: str
    is_alive: bool = True


class Collector:
    def __init__(
        self,
        options: SyscallsOptions,
        selection: ProcessFilter,
        stacks: "Stacks | None",
        gaps: Gaps,
    ) -> None:
        self._options, self._selection, self._stacks, self._gaps = options, selection, stacks, gaps
        self._owners = Owners(options.by_process or options.by_thread, is_open_ended=False)
        self._images: dict[int, _Image] = {}
        self._ended_threads: dict[int, str] = {}
        self.analysis = Analysis(options)
        self._sockets = SocketCompleter(self.analysis.subjects)

    def take_news(self, answer: Answer) -> None:
        """Call it once for every answer."""
        for record in answer.sized("NAMES"):
            self.analysis.subjects.receive(record)
        if self._stacks:
            self._stacks.receive(answer)
        for head, paths in answer.headed("IMAGES", "image_head"):
            exe, real_exe, *_ = *os.fsdecode(paths).split("\0"), ""
            if exe or real_exe:  # Otherwise it is bpfsee's own child, before its execve.
                comm, real_exe = os.fsdecode(head.comm), real_exe.removesuffix(DELETED)
                self._images[head.number] = _Image(head.pid, comm, exe, real_exe)
        for thread in answer.rows("THREADS", "thread_record"):
            self._ended_threads[thread.tid] = os.fsdecode(thread.comm)
        for thread in answer.rows("TROUBLES", "thread_record"):
            kinds = list(read_layouts("shim", "ptrace/troubles.h").enums["trouble"])
            cause, advice, is_incomplete = _TROUBLES[kinds[thread.trouble]]
            self._gaps.add(cause, advice, name=_label(thread), incomplete=is_incomplete)
        for call in answer.rows("SLOW_CALLS", "slow_call"):
            if self._owner(call.image) is not None:
                self.analysis.add_slow_call(type(call).from_buffer_copy(call))

    def result(self, answer: Answer, wall_ns: int, is_running: bool) -> SyscallsResult:
        statistics = answer.statistics
        owners = {number: self._owner(number) for number in (0, *self._images)}

        def owned(section: str, struct: str) -> Any:
            rows = ((owners.get(row.key.image), row) for row in answer.rows(section, struct))
            return ((owner, row.key, row) for owner, row in rows if owner is not None)

        open_calls = [
            OpenCall(owner, c.pid, c.tid, c.what, c.stack, c.ns, tuple(c.descriptors))
            for c in answer.rows("OPEN_CALLS", "open_call")
            if (owner := owners.get(c.image)) is not None
        ]
        records = Records(
            counts=(
                Count(owner, key.tid, key.what, key.stack, *_values(row.total))
                for owner, key, row in owned("COUNTS", "count_row")
            ),
            traffic=(
                Traffic(owner, key.subject, *_values(row.traffic))
                for owner, key, row in owned("TRAFFIC", "traffic_row")
            ),
            paths=(
                PathCount(owner, key.what, key.subject, row.calls)
                for owner, key, row in owned("PATHS", "path_row")
            ),
            open_calls=open_calls,
            details=details_of(open_calls),
            wall_ns=wall_ns,
            name_thread=lambda tid: self._ended_threads.get(tid) or procfs.comm(tid),
            unsplit_calls=statistics.unsplit_calls,
            unsent_slow_calls=statistics.unsent_slow_calls,
            has_merged_threads=bool(statistics.merged_threads),
            has_merged_subjects=bool(statistics.merged_subjects),
        )
        if self._options.by_fd:
            self._sockets.complete(living_processes(answer), is_running)
        if self._stacks:
            records.name_stacks = self._stacks.named
        result = self.analysis.result(records, is_running)
        result.overhead_ns = overhead_ns(statistics)
        if not self._options.count_only:
            result.stop_ns = _stop_ns(statistics)
            result.notes.append(
                f"ptrace adds about {result.stop_ns / 1000:.0f} µs to the time of each call, and"
                " more while the CPUs are busy. A time marked < may be mostly that."
            )
        if self._stacks:
            self._stacks.add_gaps_to(result, statistics)
        self._gaps.add_to(result)
        return result

    def _owner(self, number: int) -> Owner | None:
        """None for a process that the report leaves out."""
        image = self._images.get(number)
        if image is None:  # Processes aren't told apart.
            return Owner()
        is_reported = self._selection.admits(image.exe, image.real_exe, image.comm)
        return self._owners.of(image) if is_reported else None


def living_processes(answer: Answer) -> dict[int, str]:
    """Returns a label such as "make (42)" for each living process, by PID."""
    return {each.tid: _label(each) for each in answer.rows("LIVING", "thread_record")}


def overhead_ns(statistics: Any) -> int:
    return int(statistics.stops * _stop_ns(statistics) + statistics.hook_ns)


def _stop_ns(statistics: Any) -> int:
    if not statistics.quick_calls:
        return _USUAL_STOP_NS
    return int(statistics.quick_ns // statistics.quick_calls)


def _label(thread: Any) -> str:
    return f"{os.fsdecode(thread.comm)} ({thread.tid})"


def _values(struct: Any) -> list[int]:
    """For a structure of 64-bit counters."""
    return memoryview(struct).cast("B").cast("Q").tolist()
