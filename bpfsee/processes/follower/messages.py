"""What bpfsee and its follower tell each other."""

import enum

import msgspec

LARGEST_MESSAGE = 1 << 17
MOST_FILES = 12  # that one release can remap
# The kernel ignores the upper half of a system call's number. This marks our calls there.
INJECTED = 0xB9F5EE


class Reason(enum.IntEnum):
    EXEC = enum.auto()  # The thread is about to run a program's first instruction.
    FORK = enum.auto()  # It is a new process, and hasn't run yet.
    HOOK = enum.auto()  # A BPF program has asked for the stop.
    EXIT = enum.auto()  # Its process is ending, and still has its memory.
    REMAP_FAILED = enum.auto()


class Stop(msgspec.Struct, tag=True):
    """A thread is held until bpfsee releases it, or an `Expiry` covers this stop's number."""

    number: int
    reason: Reason
    pid: int
    tid: int
    at_ns: int
    status: int = 0  # At an exit, this is the wait status.
    registers: bytes = b""  # They are sent only at an exit.


class Expiry(msgspec.Struct, tag=True):
    """bpfsee took too long. The threads of all stops up to this one have been let run."""

    number: int


class Answer(msgspec.Struct, tag=True):
    """The outcome of a `Follow`."""

    error: str = ""


class Reaped(msgspec.Struct, tag=True):
    """Wakes bpfsee when a process of a `Follow` has ended, and its parent can wait for it."""


class Lingering(msgspec.Struct, tag=True):
    """The follower can't end yet, because a thread is blocked in a call that it has to finish."""


class Follow(msgspec.Struct, tag=True):
    """Follow a process with all its threads and descendants, or else only wait for its exit."""

    pid: int
    is_whole: bool


class StopForks(msgspec.Struct, tag=True):
    """From now on, new processes wait for bpfsee too."""


class Remap(msgspec.Struct, array_like=True):
    """Map a piece of code anew, from one of the files that came with the message."""

    start: int
    length: int
    file: int
    offset: int


class Release(msgspec.Struct, tag=True):
    """Let a stopped thread go on, after doing what the other fields ask for."""

    number: int
    remaps: tuple[Remap, ...] = ()
    spare_code: int = 0  # The address of unused executable bytes, which remapping needs.
    let_go: tuple[int, ...] = ()  # These threads are no longer to be traced.


Notice = Stop | Expiry | Answer | Reaped | Lingering
Request = Follow | StopForks | Release
