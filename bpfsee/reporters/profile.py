"""A result as weighted stacks: the common ground of folded stacks, pprof and the flame graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from bpfsee.reporters.document import View
from bpfsee.reporters.layouts import calls, leaks, syscalls
from bpfsee.reporters.memo import Memo
from bpfsee.results.calls import CallsResult
from bpfsee.results.common import CallSite, Frame, Result, Stack
from bpfsee.results.leaks import LeaksResult
from bpfsee.results.syscalls import SyscallsResult

# The measure that each `--sort` of leaks chooses for a format that holds only one.
_LEAK_MEASURES = {
    "blocks": "leaked_objects",
    "peak": "peak_space",
    "allocations": "alloc_objects",
    "allocated": "alloc_space",
    "temporary": "temporary_objects",
}
_CUT = (Frame("[outer frames missing]"),)


class Measure(NamedTuple):
    name: str
    unit: str  # count, bytes or nanoseconds
    title: str


class Sample(NamedTuple):
    stack: Stack
    values: tuple[int, ...]  # one for each measure
    state: str = ""


@dataclass
class Profile:
    measures: list[Measure]
    default: int = 0  # the measure for a format that holds only one
    samples: list[Sample] = field(default_factory=list)


def profile_of(result: Result, view: View) -> Profile | None:
    if isinstance(result, CallsResult):
        return _sampled(result) if result.sampled_ns is not None else _calls(result, view)
    if isinstance(result, SyscallsResult):
        return _syscalls(result, view)
    if isinstance(result, LeaksResult):
        return _leaks(result, view)
    return None


def _split(
    leaf: Frame, comm: str | None, count: int | None, ns: int | None, sites: list[CallSite]
) -> Iterator[Sample]:
    """A row's callers, and then whatever they leave over, so that the total is the row's."""
    root = (Frame(comm),) if comm else ()
    count, left_ns = count or 0, ns or 0
    for site in sites:
        values = (site.calls or 0, 0 if ns is None else site.total_ns or 0)
        count, left_ns = count - values[0], left_ns - values[1]
        yield Sample((leaf, *site.stack, *(_CUT if site.cut else ()), *root), values)
    if count > 0 or left_ns > 0:
        yield Sample((leaf, *root), (max(count, 0), max(left_ns, 0)))


def _counts_and_times(view: View, time_title: str) -> Profile:
    measures = [Measure("calls", "count", "Calls"), Measure("time", "nanoseconds", time_title)]
    return Profile(measures, default=int(view.sort == "time"))


def _calls(result: CallsResult, view: View) -> Profile:
    profile = _counts_and_times(view, "Time, of the calls that could be timed")
    for row in result.functions:
        leaf = Frame(calls.name_of(row), module=row.library)
        profile.samples += _split(leaf, row.comm, row.calls, calls.time_of(row), row.callers)
    return profile


def _sampled(result: CallsResult) -> Profile:
    samples = [Sample(s.stack, s.values[1:]) for s in _calls(result, View()).samples]
    outside = (result.sampled_ns or 0) - sum(sample.values[0] for sample in samples)
    if outside > 0:
        samples.append(Sample((Frame("[outside the libraries]"),), (outside,)))
    return Profile([Measure("cpu", "nanoseconds", "CPU time, sampled")], samples=samples)


def _syscalls(result: SyscallsResult, view: View) -> Profile:
    profile = _counts_and_times(view, "Time")
    profile.measures.append(Measure("errors", "count", "Failed calls"))
    if view.sort == "errors":
        profile.default = len(profile.measures) - 1
    for row in result.syscalls:
        leaf = Frame(syscalls.name_of(row))
        # `_split` gives a sample for each caller, in order, and then one for what is left over.
        failures = [sum(site.errors.values()) for site in row.callers]
        failures.append(max(sum(row.errors.values()) - sum(failures), 0))
        samples = _split(leaf, row.comm, row.calls, row.total_ns, row.callers)
        for sample, failed in zip(samples, failures, strict=False):
            profile.samples.append(sample._replace(values=(*sample.values, failed)))
    return profile


def _leaks(result: LeaksResult, view: View) -> Profile:
    # inuse and alloc are the names that pprof's users know from heap profiles.
    noun = "Listed" if view.show or result.totals.unknown.blocks else "Leaked"
    measures = [
        Measure("leaked_space", "bytes", f"{noun} bytes"),
        Measure("leaked_objects", "count", f"{noun} blocks"),
        Measure("inuse_space", "bytes", "Unfreed bytes"),
        Measure("inuse_objects", "count", "Unfreed blocks"),
        Measure("alloc_space", "bytes", "Allocated bytes"),
        Measure("alloc_objects", "count", "Allocations"),
        Measure("temporary_objects", "count", "Temporary allocations"),
        Measure("peak_space", "bytes", "Bytes at the peak"),
        Measure("peak_objects", "count", "Blocks at the peak"),
    ]
    names = [measure.name for measure in measures]
    profile = Profile(measures, names.index(_LEAK_MEASURES.get(view.sort or "", "leaked_space")))
    several = len({site.exe for site in result.sites} | {site.exe for site in result.busiest}) > 1
    roots = Memo[str, Stack](lambda exe: (Frame(exe),) if several else ())

    def whole(stack: Stack, cut: bool, exe: str) -> Stack:
        return (stack or (Frame(),)) + (_CUT if cut else ()) + roots[exe]

    def add(stack: Stack, first: str, *values: int, state: str = "") -> None:
        """The values are those of the measures from `first` on. All others are 0."""
        padded = (0,) * names.index(first) + values + (0,) * len(names)
        profile.samples.append(Sample(stack, padded[: len(names)], state))

    for site in result.sites:
        unfreed = (site.bytes, site.blocks)
        listed = unfreed if leaks.is_listed(site, view) else (0, 0)
        stack = whole(site.stack, site.cut, site.exe)
        add(stack, "leaked_space", *listed, *unfreed, state=site.state)
    others = [result.allocated_bytes, result.allocations, result.temporary or 0]
    for busy in result.busiest:
        figures = (busy.bytes, busy.allocations, busy.temporary or 0)
        add(whole(busy.stack, busy.cut, busy.exe), "alloc_space", *figures)
        others = [max(rest - figure, 0) for rest, figure in zip(others, figures, strict=True)]
    if others[1]:
        add((Frame("[other sites]"),), "alloc_space", *others)
    for held in result.peak_sites:
        add(whole(held.stack, held.cut, held.exe), "peak_space", held.bytes, held.blocks)
    return profile
