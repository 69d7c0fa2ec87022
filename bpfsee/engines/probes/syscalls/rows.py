"""Turns the kernel's counters into rows."""

import errno
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from bpfsee.analysis.histograms import buckets
from bpfsee.analysis.owners import Owner
from bpfsee.analysis.syscalls.names import BLOCKED, Syscall, error_name, unpack
from bpfsee.engines.probes.stacks import Stacks
from bpfsee.engines.probes.tally import Row
from bpfsee.results.common import CallSite, Stack
from bpfsee.results.syscalls import SyscallRow

# The kernel has a probed program make these. Made by the program itself, they fail.
_PROBES_OWN = ("uprobe", "uretprobe")


class _Part(NamedTuple):
    """One of the counters that make up a row."""

    bar: int
    stack: int
    calls: int
    ns: int


def syscall_rows(
    counted: Iterable[Row],
    thread_name: Callable[[int], str],
    stacks: Stacks | None,
    is_timed: bool,
    has_histograms: bool,
) -> list[SyscallRow]:
    gathered: dict[tuple[Owner, int, Syscall], tuple[SyscallRow, list[_Part]]] = {}
    for owner, (tid, what, stack), counters in counted:
        syscall, error, bar = unpack(what)
        if syscall.name in _PROBES_OWN and error not in (errno.ENOSYS, errno.ENXIO):
            continue
        if (owner, tid, syscall) not in gathered:
            row = SyscallRow(name=syscall.name, nr=syscall.nr, abi=syscall.abi, calls=0)
            row.pid, row.tid, row.comm = owner.pid, tid or None, owner.comm
            if tid and tid != owner.pid:  # a main thread has a name for each program that it runs
                row.comm = thread_name(tid) or owner.comm
            gathered[owner, tid, syscall] = row, []
        row, parts = gathered[owner, tid, syscall]
        calls, ns = counters["calls"], counters["ns"]
        row.calls += calls
        if is_timed:
            row.total_ns = (row.total_ns or 0) + ns
            row.max_ns = max(row.max_ns or 0, counters["max_ns"])
        if error == BLOCKED:
            row.blocked += calls
            row.blocked_ns += ns
        elif error:
            row.errors[error_name(error)] = row.errors.get(error_name(error), 0) + calls
        if has_histograms or stacks:
            parts.append(_Part(bar, stack, calls, ns))

    keys = {part.stack for _, parts in gathered.values() for part in parts}
    named = stacks.named(keys) if stacks else {}
    rows = []
    while gathered:  # the parts go as the rows grow
        _, (row, parts) = gathered.popitem()
        if has_histograms:
            row.histogram = buckets((part.bar, part.calls) for part in parts)
        if stacks:
            row.callers = sorted(_callers(parts, named, is_timed), key=lambda s: -(s.calls or 0))
        rows += [row] if row.calls else []
    return sorted(rows, key=lambda row: (-(row.total_ns or 0), -row.calls, row.name, row.pid or 0))


def _callers(
    parts: list[_Part], named: dict[int, tuple[Stack, bool]], is_timed: bool
) -> Iterator[CallSite]:
    """Stacks that differ only below `main` have one name."""
    sums: dict[tuple[Stack, bool], list[int]] = {}
    for part in parts:
        total = sums.setdefault(named[part.stack], [0, 0])
        total[0] += part.calls
        total[1] += part.ns
    for (stack, is_cut), (calls, ns) in sums.items():
        yield CallSite(stack, calls, ns if is_timed else None, is_cut)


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
