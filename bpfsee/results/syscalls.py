"""The result of `bpfsee syscalls`."""

from dataclasses import dataclass, field
from typing import ClassVar

from bpfsee.results.common import Bucket, CallSite, Result, Stack

# A program makes these calls because it has nothing to do, so their time is no sign of trouble.
_IDLE_WAITS = (
    *("accept", "epoll_wait", "epoll_pwait", "poll", "ppoll", "select", "_newselect", "pselect6"),
    *("futex", "io_getevents", "io_pgetevents", "mq_timedreceive", "msgrcv", "wait"),
    *("clock_nanosleep", "nanosleep", "pause", "restart_syscall"),
    *("rt_sigsuspend", "rt_sigtimedwait", "sigsuspend"),
)


def is_idle_wait(name: str) -> bool:
    return name.startswith(_IDLE_WAITS)


@dataclass(kw_only=True, slots=True)
class SyscallRow:
    name: str
    nr: int
    abi: str
    calls: int
    errors: dict[str, int] = field(default_factory=dict)
    total_ns: int | None = None  # None with --count-only
    max_ns: int | None = None
    blocked: int = 0  # calls still in the kernel at the end
    blocked_ns: int = 0  # their time so far, which total_ns includes
    slow: int = 0  # calls that reached --slower-than
    histogram: list[Bucket] = field(default_factory=list)
    callers: list[CallSite] = field(default_factory=list)
    pid: int | None = None
    tid: int | None = None
    comm: str | None = None


@dataclass(kw_only=True, slots=True)
class DescriptorRow:
    name: str
    calls: int = 0
    reads: int = 0
    writes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    total_ns: int | None = None
    max_ns: int | None = None
    pid: int | None = None
    comm: str | None = None


@dataclass(kw_only=True, slots=True)
class PathRow:
    syscall: str
    path: str
    calls: int = 0
    errors: dict[str, int] = field(default_factory=dict)
    pid: int | None = None
    comm: str | None = None


@dataclass(kw_only=True, slots=True)
class SingleCall:
    """A call that was slow, or is still blocked. With --count-only, its times are None."""

    syscall: str
    abi: str = "x86_64"
    at_ns: int | None = None  # when it began, from the start of the trace
    unix_ns: int | None = None  # the same moment, from 1970
    duration_ns: int | None = None
    pid: int = 0
    tid: int = 0
    comm: str = ""
    subject: str | None = None  # its file, socket, path or futex
    arguments: list[int] = field(default_factory=list)
    result: int | None = None  # None if it is still blocked, or a signal interrupted it
    error: str | None = None
    blocked: bool = False
    holder: str | None = None  # the process whose file lock it waits for
    stack: Stack = ()
    cut: bool = False


@dataclass(kw_only=True, slots=True)
class SyscallsResult(Result):
    kind: ClassVar[str] = "syscalls"

    syscalls: list[SyscallRow] = field(default_factory=list)
    descriptors: list[DescriptorRow] = field(default_factory=list)
    paths: list[PathRow] = field(default_factory=list)
    by_path: bool = False  # whether `paths` was asked for, and doesn't just come with --failed
    only_failed: bool = False  # whether the calls that succeeded were left out
    slower_than_ns: int | None = None
    slow: list[SingleCall] = field(default_factory=list)  # the slowest first
    blocked: list[SingleCall] = field(default_factory=list)
    stop_ns: int = 0  # how much a ptrace stop has added to the time of each call, roughly
