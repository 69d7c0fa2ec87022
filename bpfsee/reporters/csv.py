"""One row for each function, syscall, descriptor, leak site or finding, in exact units."""

import csv
import functools
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bpfsee.reporters.document import View
from bpfsee.reporters.text import frame_text, safe
from bpfsee.results.calls import CallsResult
from bpfsee.results.common import Result, Stack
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


def _columns(rows: Iterable[object], names: str, **computed: Any) -> Rows:
    """A header, then each row's attributes of those names, unless `computed` has a function."""
    header = names.split()
    yield header
    for row in rows:
        yield [computed[name](row) if name in computed else getattr(row, name) for name in header]


_frame_text = functools.lru_cache(maxsize=1 << 18)(frame_text)


def _stack(stack: Stack) -> str:
    return " < ".join(map(_frame_text, stack))


@functools.singledispatch
def _rows(result: Result) -> Rows:
    raise TypeError(result.kind)


@_rows.register
def _calls(result: CallsResult) -> Rows:
    return _columns(
        result.functions,
        "function library calls lower_bound total_ns timing timed_calls sampled_ns bytes pid comm",
        function=lambda row: "/".join(row.names),
    )


@_rows.register
def _syscalls(result: SyscallsResult) -> Rows:
    if result.descriptors:
        names = "name calls reads writes read_bytes written_bytes total_ns pid comm"
        return _columns(result.descriptors, names)
    return _columns(
        result.syscalls,
        "name nr abi calls errors errors_by_name total_ns max_ns blocked blocked_ns pid tid comm",
        errors=lambda row: sum(row.errors.values()),
        errors_by_name=lambda row: " ".join(f"{name}:{n}" for name, n in row.errors.items()),
    )


@_rows.register
def _leaks(result: LeaksResult) -> Rows:
    return _columns(
        result.sites,
        "state bytes blocks pid exe distribution cut stack",
        stack=lambda site: _stack(site.stack),
    )
