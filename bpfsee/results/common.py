"""What every kind of result has."""

from dataclasses import dataclass, field
from typing import ClassVar

import msgspec


# Used like a frozen dataclass, but built and hashed in C: a large result holds millions.
class Frame(msgspec.Struct, frozen=True, gc=False):
    function: str | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    offset: int | None = None  # the address as the module's ELF file gives it
    inlined: bool = False
    # What suppressions match on. They are not saved.
    symbol: str | None = None  # as the linker names it
    module_path: str | None = None


Stack = tuple[Frame, ...]  # innermost first


@dataclass(frozen=True, slots=True)
class Gap:
    """Something that was missed or can't be seen."""

    cause: str
    count: int
    advice: str
    incomplete: bool = False  # it is one of the reasons why its result is not complete


class Exit(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a launched command ended. Exactly one field is set."""

    code: int | None = None
    signal: int | None = None


@dataclass(frozen=True, slots=True)
class Bucket:
    """One bar of a latency histogram: calls that took at least low_ns and under high_ns."""

    low_ns: int
    high_ns: int
    count: int


@dataclass(frozen=True, slots=True)
class CallSite:
    """The part of a row that came from one stack."""

    stack: Stack
    calls: int | None
    total_ns: int | None = None
    cut: bool = False  # the stack's outer frames are missing
    errors: dict[str, int] = field(default_factory=dict, hash=False)  # of system calls, by name


@dataclass(kw_only=True, slots=True)
class Result:
    kind: ClassVar[str]

    target: str = ""  # a quoted command line, "pid 42", "cgroup /a" or "all processes"
    engine: str | None = None  # None in results that were saved before there was a choice
    wall_ns: int = 0
    exit: Exit | None = None
    complete: bool = True  # no event was dropped, and no figure is a lower bound
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # hints that take nothing from the figures
    overhead_ns: int | None = None  # an estimate of the time that tracing added to the target
    busy_ns: int | None = None  # the CPU time that an attached target used while it was traced
    ongoing: bool = False  # the trace is still running

    @property
    def is_covered(self) -> bool:
        """Whether all that was asked for was checked. Every all-clear and gate needs this."""
        return self.complete and not self.ongoing

    @property
    def missing(self) -> str:
        """The first reason why it is not covered."""
        if self.complete:
            return "the trace is still running"
        gaps = [gap for gap in self.gaps if gap.incomplete] or self.gaps  # old files mark none
        return gaps[0].cause.rstrip(".") if gaps else "the trace is incomplete"
