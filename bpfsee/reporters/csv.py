"""One row for each function, syscall, descriptor, leak site or finding, in exact units."""

import csv
import functools
import io
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bpfsee.quoting import safe, shell_line
from bpfsee.reporters.document import View
from bpfsee.reporters.memo import Memo
from bpfsee.reporters.text import frame_text
from bpfsee.results.calls import CallsResult
from bpfsee.results.common import Result
from bpfsee.results.fault import FaultResult
from bpfsee.results.heap import HeapResult
from bpfsee.results.hunt import HuntResult
from bpfsee.results.leaks import LeaksResult
from bpfsee.results.syscalls import SyscallsResult

Rows = Iterator[Sequence[object]]


def render(result: Result, view: View) -> bytes:
    return write_rows(_rows(result))


def write_rows(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    # A spreadsheet would run these as a formula.
    return "'" + safe(value) if value.lstrip().startswith(("=", "+", "-", "@")) else safe(value)


def columns(rows: Iterable[object], names: str, **computed: Callable[[Any], object]) -> Rows:
    """A header, then each row's attributes of those names, unless `computed` has a function."""
    frames = Memo(frame_text)
    computed.setdefault("stack", lambda row: " < ".join(map(frames.__getitem__, row.stack)))
    header = names.split()
    getters = [computed.get(name, operator.attrgetter(name)) for name in header]
    yield header
    for row in rows:
        yield [get(row) for get in getters]


@functools.singledispatch
def _rows(result: Result) -> Rows:
    raise TypeError(result.kind)


@_rows.register
def _calls(result: CallsResult) -> Rows:
    return columns(
        result.functions,
        "function library calls lower_bound total_ns timing timed_calls sampled_ns bytes pid comm"
        " share",
        function=lambda row: "/".join(row.names),
    )


@_rows.register
def _syscalls(result: SyscallsResult) -> Rows:
    if result.descriptors:
        names = "name calls reads writes read_bytes written_bytes total_ns pid comm max_ns"
        return columns(result.descriptors, names)
    if result.slower_than_ns is not None:
        return columns(
            result.slow,
            "syscall unix_ns duration_ns pid tid comm subject arguments result error blocked stack",
            arguments=lambda call: " ".join(map(str, call.arguments)),
        )
    errors: dict[str, Callable[[Any], object]] = {
        "errors": lambda row: sum(row.errors.values()),
        "errors_by_name": lambda row: " ".join(f"{name}:{n}" for name, n in row.errors.items()),
    }
    if result.by_path:
        return columns(result.paths, "path syscall calls errors errors_by_name pid comm", **errors)
    return columns(
        result.syscalls,
        "name nr abi calls errors errors_by_name total_ns max_ns blocked blocked_ns pid tid comm",
        **errors,
    )


@_rows.register
def _leaks(result: LeaksResult) -> Rows:
    return columns(result.sites, "state bytes blocks pid exe distribution cut stack")


@_rows.register
def _heap(result: HeapResult) -> Rows:
    return columns(result.groups, "state type size blocks bytes holder")


@_rows.register
def _fault(result: FaultResult) -> Rows:
    return columns(
        result.functions,
        "name calls injected shortened failed quirks left_whole",
        left_whole=lambda row: sum(row.left_whole.values()),
    )


@_rows.register
def _hunt(result: HuntResult) -> Rows:
    return columns(
        result.findings,
        "outcome function errno path fault detail alike stack replay",
        replay=lambda finding: shell_line(["bpfsee", *finding.replay]),
    )
