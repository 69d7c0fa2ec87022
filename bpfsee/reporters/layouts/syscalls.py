"""The report of `bpfsee syscalls`."""

import re
from collections.abc import Callable, Iterator, Sequence

from bpfsee.reporters import document as doc
from bpfsee.reporters.document import Cell, Column
from bpfsee.reporters.layouts import parts
from bpfsee.reporters.text import counted, duration
from bpfsee.results.syscalls import DescriptorRow, SyscallRow, SyscallsResult

NATIVE_ABI = "x86_64"
_PASSING = re.compile(
    r"(?<=:\[)\d+(?=\])"  # pipe:[123]
    r"|(?<=^/proc/)\d+"
    r"|(?<=[\d\]]:)(?:3[3-9]\d{3}|32[89]\d\d|327[6-9]\d|[45]\d{4}|60\d{3})\b"  # ephemeral ports
)


def name_of(row: SyscallRow) -> str:
    return row.name if row.abi == NATIVE_ABI else f"{row.name} ({row.abi})"


def lasting_name(descriptor: str) -> str:
    """A descriptor's name without what changes from run to run: inodes, PIDs, clients' ports."""
    return _PASSING.sub("*", descriptor)


def _subject(row: SyscallRow) -> str:
    return parts.with_process(name_of(row), row.tid or row.pid, row.comm)


def _errors(row: SyscallRow) -> int:
    return sum(row.errors.values())


def _mean(row: SyscallRow | DescriptorRow) -> float | None:
    return row.total_ns / row.calls if row.total_ns is not None and row.calls else None


def _moved(row: DescriptorRow) -> int:
    return row.read_bytes + row.written_bytes


_SYSCALL_FIGURES: dict[str | None, Callable[[SyscallRow], float | None]] = {
    "calls": lambda row: row.calls,
    "errors": _errors,
    "mean": _mean,
    "max": lambda row: row.max_ns,
}
_DESCRIPTOR_FIGURES: dict[str | None, Callable[[DescriptorRow], float | None]] = {
    "time": lambda row: row.total_ns,
    "mean": _mean,
    "bytes": _moved,
}


def layout(result: SyscallsResult, view: doc.View) -> Iterator[doc.Block]:
    before = view.previous if isinstance(view.previous, SyscallsResult) else None
    elapsed_ns = result.wall_ns - (before.wall_ns if before else 0)
    rates = parts.Rates[SyscallRow](
        before.syscalls if before else None,
        elapsed_ns,
        lambda row: (row.abi, row.nr, row.pid, row.tid),
    )
    rows = sorted(result.syscalls, key=lambda row: (row.name, row.pid or 0, row.tid or 0))
    if view.sort != "name":
        figure = _SYSCALL_FIGURES.get(view.sort, lambda row: row.total_ns)
        rows.sort(key=lambda row: (-(figure(row) or 0), -row.calls))
    if view.sort is None:
        rows.sort(key=lambda row: -(rates.of(row, lambda r: r.calls) or 0))

    yield _verdict(result)
    if result.descriptors:
        earlier = before.descriptors if before else None
        yield from _descriptors(
            result.descriptors, view, parts.Rates(earlier, elapsed_ns, lambda r: (r.name, r.pid))
        )
    shown = parts.first_with_busiest(rows, view, lambda row: row.calls)
    yield _table(shown, rates)
    yield doc.Hidden(len(rows) - len(shown), "row")
    named = [(_subject(row), row) for row in rows]
    yield from _blocked(named, view)
    yield from parts.caller_stacks((parts.Callee(name, row.callers) for name, row in named), view)
    yield from parts.histograms(((name, row.histogram, 0) for name, row in named), view)


def _verdict(result: SyscallsResult) -> doc.Verdict:
    calls = sum(row.calls for row in result.syscalls)
    if not calls and not result.descriptors:
        return doc.Verdict("No system calls were seen")
    failed = sum(map(_errors, result.syscalls))
    bound = "" if result.complete else "At least "
    return doc.Verdict(f"{bound}{counted(calls, 'system call')}, {failed:,} failed")


def _table(rows: Sequence[SyscallRow], rates: parts.Rates[SyscallRow]) -> doc.Table:
    columns = [
        Column("PID"),
        Column("TID"),
        Column("PROCESS", numeric=False),
        Column("SYSCALL", numeric=False),
        Column("CALLS/S"),
        Column("CALLS"),
        Column("TOTAL"),
        Column("MEAN", expendable=1),
        Column("MAX", expendable=2),
        Column("ERRORS", numeric=False),
    ]

    def cells(row: SyscallRow) -> list[Cell]:
        errors = sorted(row.errors.items(), key=lambda error: (-error[1], error[0]))
        return [
            parts.id_cell(row.pid),
            parts.id_cell(row.tid),
            Cell(row.comm or ""),
            Cell(name_of(row), subject=_subject(row)),
            parts.count_cell(rates.of(row, lambda r: r.calls)),
            parts.count_cell(row.calls),
            parts.time_cell(row.total_ns),
            parts.time_cell(_mean(row)),
            parts.time_cell(row.max_ns),
            Cell(", ".join(f"{count:,} {name}" for name, count in errors), _errors(row), "warn"),
        ]

    return doc.Table(columns, [cells(row) for row in rows])


def _blocked(rows: list[tuple[str, SyscallRow]], view: doc.View) -> Iterator[doc.Block]:
    blocked = sorted((named for named in rows if named[1].blocked), key=lambda n: -n[1].blocked_ns)
    if not blocked:
        return
    shown = view.first_stacks(blocked)
    entries = [
        f"{row.blocked:,} {name}" + (f" for {duration(row.blocked_ns)}" if row.blocked_ns else "")
        for name, row in shown
    ]
    if len(shown) < len(blocked):
        entries.append(f"{sum(row.blocked for _, row in blocked[len(shown) :]):,} more")
    yield doc.Paragraph(", ".join(entries) + ".", "dim", "still blocked")


def _descriptors(
    descriptors: list[DescriptorRow], view: doc.View, rates: parts.Rates[DescriptorRow]
) -> Iterator[doc.Block]:
    rows = sorted(descriptors, key=lambda row: (row.name, row.pid or 0))
    if view.sort != "name":
        figure = _DESCRIPTOR_FIGURES.get(view.sort, lambda row: row.calls)
        rows.sort(key=lambda row: (-(figure(row) or 0), -_moved(row)))
    if view.sort is None:
        rows.sort(key=lambda row: -(rates.of(row, lambda r: r.calls) or 0))
    columns = [
        *parts.PROCESS_COLUMNS,
        Column("FILE OR SOCKET", numeric=False),
        Column("CALLS/S"),
        Column("CALLS"),
        Column("READ"),
        Column("WRITTEN"),
        Column("MEAN SIZE", expendable=1),
        Column("TIME", expendable=2),
    ]

    def cells(row: DescriptorRow) -> list[Cell]:
        transfers = row.reads + row.writes
        return [
            *parts.process_cells(row.pid, row.comm),
            Cell(row.name),
            parts.count_cell(rates.of(row, lambda r: r.calls)),
            parts.count_cell(row.calls),
            parts.size_cell(row.read_bytes if row.reads or row.read_bytes else None),
            parts.size_cell(row.written_bytes if row.writes or row.written_bytes else None),
            parts.size_cell(_moved(row) / transfers if transfers else None),
            parts.time_cell(row.total_ns),
        ]

    shown = view.first_rows(rows)
    yield doc.Table(columns, [cells(row) for row in shown])
    yield doc.Hidden(len(rows) - len(shown), "descriptor")
