"""Adds records up into the three tables of a result: system calls, descriptors and paths."""

import errno
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from bpfsee.analysis.histograms import buckets
from bpfsee.analysis.owners import Owner
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.analysis.syscalls.records import (
    BLOCKED,
    Count,
    NamedStacks,
    Records,
    Traffic,
    error_name,
    unpack,
)
from bpfsee.arch import syscalls as abi
from bpfsee.results.common import CallSite, Stack
from bpfsee.results.syscalls import DescriptorRow, PathRow, SyscallRow

# The kernel has a probed program make these. If the program makes one itself, that fails.
_PROBES_OWN = ("uprobe", "uretprobe")


class _Part(NamedTuple):
    """One of the counters that make up a row."""

    bar: int
    stack: int
    error: int
    calls: int
    ns: int


def syscall_rows(
    counts: Iterable[Count], records: Records, options: SyscallsOptions
) -> list[SyscallRow]:
    is_timed = not options.count_only
    gathered: dict[tuple[Owner, int, abi.Syscall], tuple[SyscallRow, list[_Part]]] = {}
    for owner, tid, what, stack, calls, ns, max_ns in counts:
        syscall, error, is_slow, bar = unpack(what)
        if syscall.name in _PROBES_OWN and error not in (errno.ENOSYS, errno.ENXIO):
            continue
        if (owner, tid, syscall) not in gathered:
            row = SyscallRow(name=syscall.name, nr=syscall.nr, abi=syscall.abi, calls=0)
            row.pid, row.tid, row.comm = owner.pid, tid or None, owner.comm
            if tid and tid != owner.pid:  # A main thread has a name for each program that it runs.
                row.comm = records.name_thread(tid) or owner.comm
            gathered[owner, tid, syscall] = row, []
        row, parts = gathered[owner, tid, syscall]
        row.calls += calls
        row.slow += calls * is_slow
        if is_timed:
            row.total_ns = (row.total_ns or 0) + ns
            row.max_ns = max(row.max_ns or 0, max_ns)
        if error == BLOCKED:
            row.blocked += calls
            row.blocked_ns += ns
        _add_error(row.errors, error, calls)
        if options.histogram or options.stacks:
            parts.append(_Part(bar, stack, error, calls, ns))

    keys = {part.stack for _, parts in gathered.values() for part in parts}
    named = records.name_stacks(keys) if options.stacks else {}
    rows = []
    while gathered:  # Each row's parts are freed as soon as they are used.
        _, (row, parts) = gathered.popitem()
        if options.histogram:
            row.histogram = buckets((part.bar, part.calls) for part in parts)
        if options.stacks:
            row.callers = sorted(_callers(parts, named, is_timed), key=lambda s: -(s.calls or 0))
        rows += [row] if row.calls else []
    return sorted(rows, key=lambda row: (-(row.total_ns or 0), -row.calls, row.name, row.pid or 0))


def descriptor_rows(
    traffic: Iterable[Traffic], name_of: Callable[[int], str], is_timed: bool
) -> list[DescriptorRow]:
    rows: dict[tuple[Owner, str], DescriptorRow] = {}
    for each in traffic:
        owner, name = each.owner, name_of(each.subject)
        if (row := rows.get((owner, name))) is None:
            row = rows[owner, name] = DescriptorRow(name=name, pid=owner.pid, comm=owner.comm)
        row.calls += each.calls
        row.reads += each.reads
        row.writes += each.writes
        row.read_bytes += each.read_bytes
        row.written_bytes += each.written_bytes
        if is_timed:
            row.total_ns = (row.total_ns or 0) + each.ns
            row.max_ns = max(row.max_ns or 0, each.max_ns)
    return sorted(rows.values(), key=lambda row: (-row.calls, row.name))


def path_rows(counts: Iterable[tuple[Owner, int, str, int]]) -> list[PathRow]:
    """Each count is an owner, a `what`, a path and a number of calls."""
    rows: dict[tuple[Owner, str, str], PathRow] = {}
    for owner, what, path, calls in counts:
        syscall, error, *_ = unpack(what)
        if (row := rows.get(key := (owner, syscall.name, path))) is None:
            row = rows[key] = PathRow(syscall=key[1], path=path, pid=owner.pid, comm=owner.comm)
        row.calls += calls
        _add_error(row.errors, error, calls)
    return sorted(rows.values(), key=lambda r: (-sum(r.errors.values()), -r.calls, r.path))


def _add_error(errors: dict[str, int], error: int, calls: int) -> None:
    if error not in (0, BLOCKED):
        errors[error_name(error)] = errors.get(error_name(error), 0) + calls


def _callers(parts: list[_Part], named: NamedStacks, is_timed: bool) -> Iterator[CallSite]:
    """Stacks that differ only below `main` have one name, so their parts are added up."""
    calls, ns = Counter[tuple[Stack, bool]](), Counter[tuple[Stack, bool]]()
    errors: dict[tuple[Stack, bool], dict[str, int]] = {}
    for part in parts:
        stack = named[part.stack]
        calls[stack] += part.calls
        ns[stack] += part.ns
        _add_error(errors.setdefault(stack, {}), part.error, part.calls)
    for stack, count in calls.items():
        yield CallSite(stack[0], count, ns[stack] if is_timed else None, stack[1], errors[stack])
