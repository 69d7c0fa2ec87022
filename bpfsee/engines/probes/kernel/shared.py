"""The numbers that Python and the BPF programs share. C gets them as macros, such as LOSS_ROW."""

import enum

from bpfsee.processes.follower.messages import INJECTED


class Scope(enum.IntEnum):
    TREE = 0  # given processes, and whatever they start
    CGROUP = 1
    ALL = 2


class Event(enum.IntEnum):
    """What has happened to a process."""

    JOIN = 0  # It was running already, and has become part of the target.
    FORK = 1
    EXEC = 2
    EXIT = 3
    THREAD_EXIT = 4  # Its main thread has ended, or the one that its links were bound to.
    HOOK = 5  # A thread has reached a `Hook`.
    UNKNOWN_CODE = 7  # A sample's stack went through code that bpfsee hasn't examined.
    LEAVE = 8  # It was moved out of the cgroup.


class Hook(enum.IntEnum):
    """A moment at which bpfsee must look at a process. A followed thread stops for that."""

    LOADER = 1  # Libraries are mapped, and their constructors haven't run.
    SYMBOL = 2  # It calls dlsym.
    DEBUGGER = 3  # It is about to trace a thread, or to ask its parent to trace it.
    SANITIZER = 4  # It has made a child that is about to trace all its threads.


class Flag(enum.IntEnum):
    """The bits of an event's `flags`."""

    FOLLOWED = 1  # The follower traces the thread, and will stop it if that is needed.
    SHARES_MEMORY = 2  # The child runs in its parent's memory, as after vfork.


class Loss(enum.IntEnum):
    """Each way in which the kernel side can drop something."""

    EVENT = 0
    PROCESS = 1
    THREAD = 2
    OUTSIDE_NAMESPACE = 3
    STACK = 4
    ROW = 5
    BLOCK = 6
    STACK_DEPTH = 7


def macros(prefix: str, numbers: type[enum.IntEnum]) -> dict[str, int]:
    return {f"{prefix}_{member.name}": member.value for member in numbers}


MACROS = {
    **macros("SCOPE", Scope),
    **macros("EVENT", Event),
    **macros("HOOK", Hook),
    **macros("FLAG", Flag),
    "INJECTED": INJECTED,
    **macros("LOSS", Loss),
    "LOSS_KINDS": len(Loss),
}
