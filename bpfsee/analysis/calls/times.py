"""The rule for a function's time and its share of the run, whichever engine measured them.

A clock read at both ends of a call is exact for long calls, and noise for short ones. Samples are
fair to any mix of calls, but need many. So engines do both, and this picks the better figure.
"""

import enum
from typing import NamedTuple

from bpfsee.analysis.calls.records import Counters
from bpfsee.results.calls import Timing

_SHORTEST_TOTAL_NS = 10_000  # A first call's cache misses and page faults can come to this.
_FEWEST_SAMPLES = 3  # With fewer, a chance hit would rank a function that took no time.
_AMPLE_SAMPLES = 25


class Source(enum.Enum):
    """Where the time of a function's timed calls is taken from."""

    CLOCK = enum.auto()
    SAMPLES = enum.auto()


class Time(NamedTuple):
    wall_ns: int
    own_ns: int  # without the waits for a CPU, which only say how busy the machine was
    unsampled_ns: int  # what `own_ns` adds to the run's samples


def best_source(counters: Counters, period_ns: int) -> Source:
    clocked_ns = time_by(Source.CLOCK, counters._replace(sampled_untimed_ns=0)).own_ns
    if clocked_ns < _SHORTEST_TOTAL_NS:
        return Source.SAMPLES
    # Over many short calls, the interrupts that fall inside the tracing add up too.
    if clocked_ns > 4 * counters.overhead_ns:
        return Source.CLOCK
    is_mostly_long = 2 * counters.long_calls >= counters.timed_calls
    has_ample_samples = counters.sampled_timed_ns >= _AMPLE_SAMPLES * period_ns
    return Source.CLOCK if is_mostly_long and not has_ample_samples else Source.SAMPLES


def time_by(source: Source, counters: Counters) -> Time:
    untimed_ns = counters.sampled_untimed_ns
    if source is Source.SAMPLES:
        total_ns = untimed_ns + counters.sampled_timed_ns + counters.asleep_ns
        return Time(total_ns, total_ns, counters.asleep_ns)
    wall_ns = max(counters.raw_ns - counters.overhead_ns, 0)
    own_ns = max(wall_ns - counters.queued_ns, 0)
    return Time(wall_ns + untimed_ns, own_ns + untimed_ns, own_ns - counters.sampled_timed_ns)


def timing_of(source: Source, counters: Counters, period_ns: int) -> Timing:
    """How far the time of a function can be trusted."""
    own_ns = time_by(source, counters).own_ns
    if source is Source.SAMPLES:
        is_seen = own_ns >= _FEWEST_SAMPLES * period_ns or counters.asleep_ns >= _SHORTEST_TOTAL_NS
        return "estimate" if is_seen else "too-short"
    is_clean = counters.timed_calls == counters.calls and not counters.nested_calls
    return "measured" if is_clean and own_ns > 2 * counters.overhead_ns else "estimate"
