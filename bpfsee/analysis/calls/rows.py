"""Turns the kernel's counters into a row, and decides what can honestly be said of its time."""

from collections import Counter
from dataclasses import dataclass, field

from bpfsee.analysis.histograms import buckets
from bpfsee.results.calls import FunctionRow, Timing
from bpfsee.results.common import CallSite, Stack
from bpfsee.results.gaps import Gaps

_SHORTEST_TOTAL_NS = 10_000  # a first call's cache misses and page faults can come to this


@dataclass
class Counts:
    totals: Counter[str] = field(default_factory=Counter)  # the fields of `struct total`
    callers: dict[Stack, Counter[str]] = field(default_factory=dict)
    bars: Counter[int] = field(default_factory=Counter)
    has_bytes: bool = False
    is_lower_bound: bool = False
    may_have_own_jumps: bool = False

    def fill(self, row: FunctionRow, is_timed: bool) -> FunctionRow:
        row.calls = self.totals["calls"]
        row.timed_calls = min(self.totals["timed_calls"], row.calls)
        row.lower_bound = self.is_lower_bound or bool(self.totals["doubtful_calls"])
        row.bytes = self.totals["bytes"] if self.has_bytes else None
        row.timing = self._timing() if is_timed else "off"
        has_time = row.timing in ("measured", "estimate")
        row.total_ns = _own_ns(self.totals) if has_time else None
        row.histogram = buckets(self.bars.items())
        row.callers = [
            CallSite(stack, totals["calls"], _own_ns(totals) if has_time else None, cut=not stack)
            for stack, totals in sorted(self.callers.items(), key=lambda each: -each[1]["calls"])
        ]
        return row

    def add_gaps(self, gaps: Gaps, name: str) -> None:
        totals = self.totals
        if totals["doubtful_calls"]:
            gaps.add(
                "calls through pointers were not counted, as they may be the library's own",
                "Some may be a callback's last act. --internal counts them all.",
                name=name,
                count=totals["doubtful_calls"],
            )
        if self.may_have_own_jumps and totals["calls"]:
            gaps.add(
                "counts may include a library's own jumps through its tables of functions",
                "A run that times every function tells those apart.",
                name=name,
                incomplete=False,
            )
        if 0 < totals["timed_calls"] < totals["calls"] and not totals["thinned_calls"]:
            gaps.add(
                "calls are counted, but missing from their function's time and returned bytes",
                "They hadn't returned, or left by longjmp, an exception or a jump to unknown code.",
                name=name,
                count=totals["calls"] - totals["timed_calls"],
                incomplete=False,
            )

    def _timing(self) -> Timing:
        totals = self.totals
        # One preemption would make a short function look long.
        own_ns = _own_ns(totals) - totals["queued_ns"]
        if not totals["timed_calls"]:
            return "unsafe"
        # Interrupts and preemption that fall inside the probes add up too, over many short calls.
        is_mostly_long = 2 * totals["long_calls"] >= totals["timed_calls"]
        if own_ns < _SHORTEST_TOTAL_NS or not (is_mostly_long or own_ns > 4 * totals["probes_ns"]):
            return "too-short"
        is_each_timed = totals["timed_calls"] == totals["calls"] and not totals["thinned_calls"]
        is_clean = is_each_timed and not totals["nested_calls"]
        return "measured" if is_clean and own_ns > 2 * totals["probes_ns"] else "estimate"


def _own_ns(totals: Counter[str]) -> int:
    return max(totals["raw_ns"] - totals["probes_ns"], 0)
