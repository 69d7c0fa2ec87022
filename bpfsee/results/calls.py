"""The result of `bpfsee calls`."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from bpfsee.results.common import Bucket, CallSite, Result

# measured: each call was timed, and only the function's own probes fired. estimate: the time comes
# from samples, or probes fired inside it and their cost was taken out. too-short: neither the clock
# nor the samples can tell it from noise. unsafe: its end can't be seen without harm, or it never
# returned. off: timing wasn't asked for.
Timing = Literal["measured", "estimate", "too-short", "unsafe", "off"]


@dataclass(kw_only=True, slots=True)
class FunctionRow:
    names: list[str]  # several where the functions can't be told apart
    library: str
    calls: int | None  # None when sampled
    lower_bound: bool = False
    total_ns: int | None = None
    timing: Timing = "off"
    timed_calls: int = 0  # the calls that total_ns covers: the mean's divisor
    share: float | None = None  # of the result's run_ns
    sampled_ns: int | None = None
    bytes: int | None = None
    histogram: list[Bucket] = field(default_factory=list)
    callers: list[CallSite] = field(default_factory=list)
    pid: int | None = None
    comm: str | None = None


@dataclass(kw_only=True, slots=True)
class CallsResult(Result):
    kind: ClassVar[str] = "calls"

    functions: list[FunctionRow] = field(default_factory=list)
    sampled_ns: int | None = None  # with --sample: all CPU time, inside libraries and outside
    run_ns: int | None = None  # all threads' CPU time without the tracing, and their waits in calls
