"""Turns the records of a run into the rows of its result."""

from collections import Counter
from collections.abc import Iterable

from bpfsee.analysis.calls import times
from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.analysis.calls.records import Callee, FunctionRecord, RunRecord, SampledCall
from bpfsee.analysis.calls.times import Source
from bpfsee.analysis.histograms import buckets
from bpfsee.results.calls import CallsResult, FunctionRow
from bpfsee.results.common import CallSite, Stack
from bpfsee.results.gaps import Gaps


def counted_result(run: RunRecord, options: CallsOptions, gaps: Gaps) -> CallsResult:
    rows: list[tuple[FunctionRow, int]] = []  # each with the time that its share goes by
    run_ns = run.sampled_ns
    for callee, record in run.functions.items():
        _add_gaps(record, "/".join(callee.names), gaps)
        if not record.counters.calls:
            continue
        row = _counted_row(callee, record)
        source = None if options.count_only else _fill_time(row, record, run.period_ns)
        row.callers = _callers(record, source)
        part_ns = 0
        if source:
            part_ns = times.part_of_run_ns(source, record.counters, callee.names, run.period_ns)
            run_ns += part_ns - record.counters.sampled_ns  # Its figure replaces its samples.
        rows.append((row, part_ns))

    run_ns = max([run_ns, *(part_ns for _, part_ns in rows)])
    has_shares = run_ns >= times.FEWEST_SAMPLES_FOR_SHARES * run.period_ns
    for row, part_ns in rows:
        row.share = round(part_ns / run_ns, 6) if has_shares and row.total_ns is not None else None
    rows.sort(
        key=lambda pair: (-pair[1], -(pair[0].total_ns or 0), -(pair[0].calls or 0), pair[0].names)
    )
    functions = [row for row, _ in rows]
    return CallsResult(functions=functions, run_ns=None if options.count_only else run_ns)


def sampled_result(calls: Iterable[SampledCall], total_ns: int) -> CallsResult:
    """The result of --sample. `total_ns` is all CPU time, inside libraries and outside."""
    sites: dict[Callee, Counter[tuple[Stack, bool]]] = {}
    for call in calls:
        sites.setdefault(call.callee, Counter())[call.stack, call.is_cut] += call.ns
    rows = [_empty_row(callee) for callee in sites]
    for row, spent in zip(rows, sites.values(), strict=True):
        row.sampled_ns = spent.total()
        row.callers = [CallSite(stack, None, ns, cut) for (stack, cut), ns in spent.most_common()]
    rows.sort(key=lambda row: (-(row.sampled_ns or 0), row.names))
    return CallsResult(functions=rows, sampled_ns=total_ns)


def _empty_row(callee: Callee) -> FunctionRow:
    owner, library, names = callee
    return FunctionRow(names=list(names), library=library, calls=None, **owner._asdict())


def _counted_row(callee: Callee, record: FunctionRecord) -> FunctionRow:
    row, counters = _empty_row(callee), record.counters
    row.calls = counters.calls
    row.lower_bound = record.is_lower_bound or bool(counters.doubtful_calls)
    row.bytes = counters.bytes if record.has_bytes else None
    row.histogram = buckets(record.bars.items())
    return row


def _fill_time(row: FunctionRow, record: FunctionRecord, period_ns: int) -> Source | None:
    """Returns where the time came from, or None if the row has none."""
    counters = record.counters
    covered = counters.timed_calls + counters.sampled_calls
    row.timed_calls = min(covered, counters.calls)
    source = times.best_source(counters, period_ns)
    row.timing = times.timing_of(source, counters, period_ns) if covered else "unsafe"
    if row.timing in ("too-short", "unsafe"):
        return None
    row.total_ns = times.total_ns(source, counters)
    return source


def _callers(record: FunctionRecord, source: Source | None) -> list[CallSite]:
    return [
        CallSite(stack, each.calls, times.total_ns(source, each) if source else None, not stack)
        for stack, each in sorted(record.callers.items(), key=lambda pair: -pair[1].calls)
    ]


def _add_gaps(record: FunctionRecord, name: str, gaps: Gaps) -> None:
    counters = record.counters
    if counters.doubtful_calls:
        gaps.add(
            "calls through pointers were not counted, as they may be the library's own",
            "Some may be a callback's last act. --internal counts them all.",
            name=name,
            count=counters.doubtful_calls,
        )
    if record.may_have_own_jumps and counters.calls:
        gaps.add(
            "counts may include a library's own jumps through its tables of functions",
            "A run that times every function tells those apart.",
            name=name,
            incomplete=False,
        )
    covered = counters.timed_calls + counters.sampled_calls
    if 0 < covered < counters.calls:
        gaps.add(
            "calls are counted, but missing from their function's time and returned bytes",
            "They hadn't returned, or left by longjmp, an exception or a jump to unknown code.",
            name=name,
            count=counters.calls - covered,
            incomplete=False,
        )
