"""Turns the records of either engine into the result of `bpfsee syscalls`."""

import itertools
from collections.abc import Iterator
from typing import Any

from bpfsee.analysis.owners import MOST_PAST_PROCESSES, Owner
from bpfsee.analysis.syscalls import rows, single_calls
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.analysis.syscalls.records import NUMBERS, Count, Details, Records, Traffic, unpack
from bpfsee.analysis.syscalls.single_calls import Clock, SlowCalls
from bpfsee.analysis.syscalls.subjects import OTHER, UNREADABLE, Subjects
from bpfsee.arch import syscalls as abi
from bpfsee.results.common import Gap
from bpfsee.results.garbage import no_collections
from bpfsee.results.syscalls import SingleCall, SyscallRow, SyscallsResult

_MORE_ROWS = "Raise --max-rows."


class Analysis:
    """An engine streams names and slow calls into it, and hands it the counts for each report."""

    def __init__(self, options: SyscallsOptions) -> None:
        self._options = options
        self._highest: dict[tuple[Any, ...], SyscallRow] = {}
        self.subjects = Subjects()
        self.slow_calls = SlowCalls()
        self.clock = Clock(0, 0)

    def add_slow_call(self, record: Any) -> None:
        """Takes a `struct slow_call`. The names of its subjects should have come already."""
        self.slow_calls.add(record)
        if notify := self._options.on_slow_call:
            notify(single_calls.slow_call(record, self.subjects, self.clock))

    @no_collections()
    def result(self, records: Records, is_running: bool = False) -> SyscallsResult:
        options = self._options
        counts = itertools.chain(records.counts, self._open_counts(records))
        traffic = itertools.chain(records.traffic, self._open_traffic(records))
        syscalls = rows.syscall_rows(counts, records, options)
        result = SyscallsResult(
            syscalls=self._never_lower(syscalls) if is_running else syscalls,
            descriptors=rows.descriptor_rows(traffic, self.subjects.name, not options.count_only),
            paths=rows.path_rows(self._path_counts(records)),
            by_path=options.by_path,
            only_failed=options.failed,
            slower_than_ns=options.slower_than_ns,
        )
        self._add_single_calls(result, records)
        self._add_gaps(result, records)
        self._add_notes(result, records)
        return result

    def _open_counts(self, records: Records) -> Iterator[Count]:
        for call in records.open_calls:
            tid = call.tid if self._options.by_thread else 0
            yield Count(call.owner, tid, call.what, call.stack, 1, call.ns, call.ns)

    def _open_traffic(self, records: Records) -> Iterator[Traffic]:
        for call in records.open_calls if self._options.by_fd else ():
            for subject in filter(None, call.descriptors):
                yield Traffic(call.owner, subject, 1, ns=call.ns, max_ns=call.ns)

    def _path_counts(self, records: Records) -> Iterator[tuple[Owner, int, str, int]]:
        for owner, what, subject, calls in records.paths:
            yield owner, what, self.subjects.name(subject), calls
        for call in records.open_calls if self._options.lists_paths else ():
            for path in records.details.get(call.tid, Details()).paths:
                yield call.owner, call.what, path, 1

    def _add_single_calls(self, result: SyscallsResult, records: Records) -> None:
        stack_keys: list[tuple[SingleCall, int]] = []
        for record in self.slow_calls:
            result.slow.append(single_calls.slow_call(record, self.subjects, self.clock))
            stack_keys.append((result.slow[-1], record.stack))
        for each in single_calls.longest(records.open_calls):
            at_ns = None if self._options.count_only else records.wall_ns - each.ns
            details = records.details.get(each.tid, Details())
            call = single_calls.blocked_call(each, details, self.subjects, at_ns, self.clock)
            result.blocked.append(call)
            stack_keys.append((call, each.stack))
            if unpack(each.what).is_slow:
                result.slow.append(call)
        result.slow.sort(key=lambda call: -(call.duration_ns or 0))
        if self._options.walks_stacks:
            named = records.name_stacks({key for _, key in stack_keys})
            for call, key in stack_keys:
                call.stack, call.cut = named[key]

    def _never_lower(self, syscalls: list[SyscallRow]) -> list[SyscallRow]:
        """Keeps live figures from stepping back. A reading can miss calls that are just being moved
        from one table to another, and a monitor would take that for a reset."""
        highest = {}
        for row in syscalls:
            key = (row.abi, row.nr, row.name, row.pid, row.tid, row.comm)
            before = self._highest.get(key)
            highest[key] = before if before and before.calls > row.calls else row
        self._highest = highest
        return list(highest.values())

    def _add_gaps(self, result: SyscallsResult, records: Records) -> None:
        def calls_on(name: str) -> int:
            on_files = sum(row.calls for row in result.descriptors if row.name == name)
            on_paths = sum(  # A call that was itself given a bad pointer hides nothing.
                row.calls - row.errors.get("EFAULT", 0) * (name == UNREADABLE)
                for row in result.paths
                if row.path == name
            )
            return on_files + on_paths

        options = self._options
        queued = (r for r in result.syscalls if r.name.startswith(("io_uring_enter", "io_submit")))
        for cause, count, advice in (
            (
                "calls are counted without their thread or stack, as the table was full",
                records.unsplit_calls,
                _MORE_ROWS,
            ),
            (
                f"calls are listed under {OTHER}, as there was no room for more names",
                calls_on(OTHER),
                _MORE_ROWS,
            ),
            (
                f"calls are listed under {UNREADABLE}, as their path or file could not be read",
                calls_on(UNREADABLE),
                "A process that guards its memory can be read only by root.",
            ),
            (
                "slow calls are counted but not listed, as they came too fast",
                records.unsent_slow_calls,
                "Raise --slower-than.",
            ),
            (
                "I/O through io_uring or io_submit is not in the figures of files and paths",
                any(queued) and (options.by_fd or options.by_path),
                "It takes no system call of its own.",
            ),
        ):
            if count:
                result.gaps.append(Gap(cause, int(count), advice, incomplete=True))
                result.complete = False
        stackless = sum(
            site.calls or 0
            for row in result.syscalls
            for site in row.callers
            if row.abi != abi.NATIVE_ABI and not site.stack
        )
        if stackless:
            cause = "calls of 32-bit programs have no stack"
            result.gaps.append(Gap(cause, stackless, "Only 64-bit code can be walked."))

    def _add_notes(self, result: SyscallsResult, records: Records) -> None:
        if records.has_merged_subjects:
            result.notes.append(
                "There were so many sockets and pipes that the later ones share rows,"
                " with * for the inode or the client's port."
            )
        if records.has_merged_threads:
            limit = NUMBERS["MOST_PAST_THREADS"]
            result.notes.append(
                f"Ended threads after the first {limit:,} share rows without a TID."
            )
        if self._options.by_process and any(r.comm and not r.pid for r in result.syscalls):
            result.notes.append(
                f"Ended processes after the first {MOST_PAST_PROCESSES:,} share rows without a PID."
            )
