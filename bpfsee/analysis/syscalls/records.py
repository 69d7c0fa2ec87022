"""What an engine hands to the analysis. shim/syscalls/records.h has the layouts behind it."""

import errno
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from bpfsee.analysis.owners import Owner
from bpfsee.arch import syscalls as abi
from bpfsee.results.common import Stack

NUMBERS, STRUCTS = abi.LAYOUTS.numbers, abi.LAYOUTS.structs
BLOCKED = NUMBERS["BLOCKED"]  # stands in place of an error if the call never returned

_ERROR_SHIFT, _SLOW_SHIFT, _BAR_SHIFT = (
    NUMBERS[f"{part}_SHIFT"] for part in ("ERROR", "SLOW", "BAR")
)
# Python knows some numbers by a second name, and lacks those that leak out of the kernel.
_ERRORS = {
    **errno.errorcode,
    errno.EAGAIN: "EAGAIN",
    errno.EDEADLK: "EDEADLK",
    errno.EOPNOTSUPP: "EOPNOTSUPP",
    133: "EHWPOISON",
    515: "ENOIOCTLCMD",
    524: "ENOTSUPP",
}

# For each key of a stack, its frames and whether they are cut short.
NamedStacks = Mapping[int, tuple[Stack, bool]]


class Outcome(NamedTuple):
    syscall: abi.Syscall
    error: int  # 0, an errno or BLOCKED
    is_slow: bool
    bar: int  # of the histogram


def unpack(what: int) -> Outcome:
    return Outcome(
        abi.identified(what % (1 << _ERROR_SHIFT)),
        what >> _ERROR_SHIFT & BLOCKED,
        bool(what >> _SLOW_SHIFT & 1),
        what >> _BAR_SHIFT,
    )


def error_name(number: int) -> str:
    return _ERRORS.get(number) or f"errno {number}"


class Count(NamedTuple):
    """Calls that are alike in all that the options tell apart. The same key may come again."""

    owner: Owner
    tid: int  # 0 unless threads are told apart
    what: int
    stack: int
    calls: int
    ns: int = 0
    max_ns: int = 0


class Traffic(NamedTuple):
    """The calls on one file or socket."""

    owner: Owner
    subject: int
    calls: int
    reads: int = 0
    writes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    ns: int = 0
    max_ns: int = 0


class PathCount(NamedTuple):
    owner: Owner
    what: int
    subject: int
    calls: int


class OpenCall(NamedTuple):
    """A call that has not returned yet. It is in no `Count` and no `Traffic`."""

    owner: Owner
    pid: int
    tid: int
    what: int
    stack: int
    ns: int
    descriptors: tuple[int, ...] = ()  # their keys


class Details(NamedTuple):
    """What could be found out about an open call."""

    comm: str = ""
    arguments: tuple[int, ...] = ()
    paths: tuple[str, ...] = ()
    holder: str | None = None  # of the lock that it waits for


@dataclass(kw_only=True)
class Records:
    """Everything that a trace has seen so far, but for names and slow calls, which are streamed."""

    counts: Iterable[Count] = ()
    traffic: Iterable[Traffic] = ()
    paths: Iterable[PathCount] = ()
    open_calls: list[OpenCall] = field(default_factory=list)
    details: Mapping[int, Details] = field(default_factory=dict)  # of open calls, by TID
    wall_ns: int = 0
    name_thread: Callable[[int], str] = lambda tid: ""
    name_stacks: Callable[[set[int]], NamedStacks] = lambda keys: dict.fromkeys(keys, ((), True))

    unsplit_calls: int = 0  # were counted without their thread and stack
    unsent_slow_calls: int = 0
    has_merged_threads: bool = False
    has_merged_subjects: bool = False
