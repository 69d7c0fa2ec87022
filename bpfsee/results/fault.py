"""The result of `bpfsee fault`."""

from dataclasses import dataclass, field
from typing import ClassVar

from bpfsee.results.common import Result, Stack

# Why a transfer was left whole.
REASONS = {
    "one-byte": "one byte or none was asked for",
    "less-there": "it gave less than the cut allowed: end of file, little data, or an error",
    "datagram": "datagrams and packets go whole",
    "event-fd": "eventfd, timerfd, signalfd and inotify give whole records",
    "device": "devices such as /dev/urandom and /dev/null go whole",
    "terminal": "a terminal gives whole lines",
    "pseudo-file": "files in /proc, /sys and the like go whole",
    "atomic-write": "pipe writes up to 4,096 bytes are atomic",
    "pipe-size": "the program has asked what the pipe holds, and writes no more",
    "pipe-word": "an int or a pointer on the program's own pipe arrives whole",
    "self-pipe": "the program's own non-blocking pipe carries whole records",
    "waitall": "MSG_WAITALL or SO_RCVLOWAT asked for all of it",
    "peeked": "MSG_PEEK or FIONREAD has shown what is there",
    "edge-triggered": "under edge-triggered epoll, short means drained",
    "hung-up": "after epoll has reported a hang-up, short means the end",
    "direct-io": "O_DIRECT transfers must stay aligned",
    "ancillary": "it carries descriptors, control data or urgent data",
    "unknown-fd": "the descriptor is closed, a folder, above 65,535, or opened under seccomp",
    "other-path": "the file doesn't match --path",
}


@dataclass(kw_only=True, slots=True)
class FunctionFaults:
    name: str
    calls: int
    injected: int  # the sum of the next three
    shortened: int = 0
    failed: int = 0
    quirks: int = 0
    left_whole: dict[str, int] = field(default_factory=dict)  # by reason


@dataclass(kw_only=True, slots=True)
class Injection:
    """Where a single fault struck."""

    function: str
    errno: str | None = None
    path: str | None = None
    stack: Stack = ()


@dataclass(kw_only=True, slots=True)
class FaultResult(Result):
    kind: ClassVar[str] = "fault"

    seed: int = 0
    injected: int = 0
    stdout_full: bool = False
    functions: list[FunctionFaults] = field(default_factory=list)
    injections: list[Injection] = field(default_factory=list)
    crash_stack: Stack = ()  # where a process died after a rule had fired
    crash_signal: int | None = None
    replay: list[str] = field(default_factory=list)  # the arguments of bpfsee that repeat the run
