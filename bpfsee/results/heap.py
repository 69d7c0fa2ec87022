"""The result of `bpfsee heap`."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from bpfsee.results.common import Result
from bpfsee.results.leaks import Amount

RegionKind = Literal["heap", "free", "stack", "anonymous", "file", "shared"]
GroupState = Literal["lost", "indirect", "possible", "reachable", "unknown"]


@dataclass(slots=True)
class Region:
    kind: RegionKind
    resident_bytes: int


@dataclass(kw_only=True, slots=True)
class HeapTotals:
    lost: Amount = field(default_factory=Amount)
    indirect: Amount = field(default_factory=Amount)
    possible: Amount = field(default_factory=Amount)
    reachable: Amount = field(default_factory=Amount)
    unknown: Amount = field(default_factory=Amount)  # no pointer was found, but memory is missing
    free: Amount = field(default_factory=Amount)


@dataclass(kw_only=True, slots=True)
class Group:
    """The blocks that share a state, a type and a size."""

    state: GroupState
    type: str | None  # a C++ class, or a kind of content
    size: int  # what a block can hold, which is at least what was asked for
    blocks: int
    bytes: int
    holder: str | None = None  # the root that keeps most of them alive
    contents: list[str] = field(default_factory=list)  # the beginnings of a few, if asked for


@dataclass(slots=True)
class Holder:
    """A root, and the reachable blocks that are nearer to it than to any other."""

    name: str
    blocks: int
    bytes: int


@dataclass(kw_only=True, slots=True)
class HeapResult(Result):
    kind: ClassVar[str] = "heap"

    exe: str = ""
    allocator: str | None = None  # the one whose blocks are listed
    resident_bytes: int = 0
    regions: list[Region] = field(default_factory=list)  # they add up to resident_bytes
    totals: HeapTotals = field(default_factory=HeapTotals)
    groups: list[Group] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    arenas: int = 0
    trimmable_bytes: int | None = None  # resident memory that malloc_trim(0) would give back
    pause_ns: int | None = None  # the longest; None for a core file
