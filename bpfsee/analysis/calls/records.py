"""What an engine hands to the analysis of calls."""

import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bpfsee.analysis.owners import Owner
from bpfsee.results.common import Stack


class Counters(NamedTuple):
    """Sums over the calls of one function. A timed call had a clock read at both of its ends."""

    calls: int = 0
    doubtful_calls: int = 0  # not in `calls`, as they may be the library's own
    bytes: int = 0
    timed_calls: int = 0
    sampled_calls: int = 0  # other calls, whose time the samples stand for
    long_calls: int = 0  # timed calls that stand out from the noise of timing them
    nested_calls: int = 0  # timed calls inside which other calls were traced
    raw_ns: int = 0  # between the two readings of the clock
    overhead_ns: int = 0  # the part of raw_ns that tracing added
    queued_ns: int = 0  # the part spent waiting for a CPU, if the samples leave that out
    asleep_ns: int = 0  # the part spent blocked, if the samples leave that out
    sampled_timed_ns: int = 0  # by the samples that fell in timed calls
    sampled_untimed_ns: int = 0  # by the samples that fell in the other calls

    @property
    def sampled_ns(self) -> int:
        return self.sampled_timed_ns + self.sampled_untimed_ns

    def plus(self, other: "Counters") -> "Counters":
        return Counters(*map(operator.add, self, other))


class Callee(NamedTuple):
    """What one row of a result is about."""

    owner: Owner
    library: str
    names: tuple[str, ...]


@dataclass
class FunctionRecord:
    counters: Counters = field(default_factory=Counters)
    callers: dict[Stack, Counters] = field(default_factory=dict)
    bars: Counter[int] = field(default_factory=Counter)  # see analysis/histograms.py
    has_bytes: bool = False
    is_lower_bound: bool = False
    may_have_own_jumps: bool = False

    def add(self, counters: Counters, caller: Stack | None = None) -> None:
        self.counters = self.counters.plus(counters)
        if caller is not None and counters.calls:
            self.callers[caller] = self.callers.get(caller, Counters()).plus(counters)


@dataclass
class RunRecord:
    """All that a run with counts has recorded so far."""

    period_ns: int  # the time that one sample stands for
    sampled_ns: int = 0  # by all samples, inside calls and outside, but for those of the tracing
    functions: dict[Callee, FunctionRecord] = field(default_factory=dict)

    def function(self, owner: Owner, library: str, names: Iterable[str]) -> FunctionRecord:
        return self.functions.setdefault(Callee(owner, library, tuple(names)), FunctionRecord())


class SampledCall(NamedTuple):
    """CPU time that --sample found in one function, called from one place."""

    callee: Callee
    stack: Stack
    is_cut: bool
    ns: int
