"""Turns the kernel's counters into rows."""

import errno
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bpfsee.collectors.syscalls.names import BLOCKED, Syscall, error_name, unpack
from bpfsee.results.common import CallSite, Stack
from bpfsee.results.syscalls import SyscallRow
from bpfsee.tracing.histograms import buckets
from bpfsee.tracing.stacks import Stacks
from bpfsee.tracing.tally import Owner, Row

# The kernel has a probed program make these. Made by the program itself, they fail.
_PROBES_OWN = ("uprobe", "uretprobe")


@dataclass
class _Sums:
    row: SyscallRow
    bars: Counter[int] = field(default_factory=Counter)
    calls_by_stack: Counter[int] = field(default_factory=Counter)
    ns_by_stack: Counter[int] = field(default_factory=Counter)


def syscall_rows(
    counted: Iterable[Row],
    thread_name: Callable[[int], str],
    stacks: Stacks | None,
    is_timed: bool,
    has_histograms: bool,
) -> list[SyscallRow]:
    gathered: dict[tuple[Owner, int, Syscall], _Sums] = {}
    for owner, (tid, what, stack), counters in counted:
        syscall, error, bar = unpack(what)
        if syscall.name in _PROBES_OWN and error not in (errno.ENOSYS, errno.ENXIO):
            continue
        if (sums := gathered.get((owner, tid, syscall))) is None:
            row = SyscallRow(name=syscall.name, nr=syscall.nr, abi=syscall.abi, calls=0)
            row.pid, row.tid, row.comm = owner.pid, tid or None, owner.comm
            if tid and tid != owner.pid:  # a main thread has a name for each program that it runs
                row.comm = thread_name(tid) or owner.comm
            sums = gathered[owner, tid, syscall] = _Sums(row)
        row, calls, ns = sums.row, counters["calls"], counters["ns"]
        row.calls += calls
        if is_timed:
            row.total_ns = (row.total_ns or 0) + ns
            row.max_ns = max(row.max_ns or 0, counters["max_ns"])
        if error == BLOCKED:
            row.blocked += calls
            row.blocked_ns += ns
        elif error:
            row.errors[error_name(error)] = row.errors.get(error_name(error), 0) + calls
        if has_histograms:
            sums.bars[bar] += calls
        if stacks:
            sums.calls_by_stack[stack] += calls
            sums.ns_by_stack[stack] += ns

    keys = {key for sums in gathered.values() for key in sums.calls_by_stack}
    named = stacks.named(keys) if stacks else {}
    for sums in gathered.values():
        sums.row.histogram = buckets(sums.bars)
        sums.row.callers = sorted(_callers(sums, named, is_timed), key=lambda s: -(s.calls or 0))
    rows = [sums.row for sums in gathered.values() if sums.row.calls]
    return sorted(rows, key=lambda row: (-(row.total_ns or 0), -row.calls, row.name))


def _callers(
    sums: _Sums, named: dict[int, tuple[Stack, bool]], is_timed: bool
) -> Iterator[CallSite]:
    """Stacks that differ only below `main` have one name."""
    calls, ns = Counter[tuple[Stack, bool]](), Counter[tuple[Stack, bool]]()
    for key, count in sums.calls_by_stack.items():
        calls[named[key]] += count
        ns[named[key]] += sums.ns_by_stack[key]
    for (stack, is_cut), count in calls.items():
        yield CallSite(stack, count, ns[stack, is_cut] if is_timed else None, is_cut)


class Ratchet:
    """Keeps live figures from stepping back. A reading can miss calls that are just being moved
    from their thread to the shared table, and a monitor would take that for a reset."""

    def __init__(self) -> None:
        self._highest: dict[tuple[Any, ...], SyscallRow] = {}

    def apply(self, rows: list[SyscallRow]) -> list[SyscallRow]:
        highest = {}
        for row in rows:
            key = (row.abi, row.nr, row.name, row.pid, row.tid, row.comm)
            before = self._highest.get(key)
            highest[key] = before if before and before.calls > row.calls else row
        self._highest = highest
        return list(highest.values())
