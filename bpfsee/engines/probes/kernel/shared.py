"""The numbers that Python and the BPF programs share. C gets them as macros, such as LOSS_ROW."""

import enum


class Scope(enum.IntEnum):
    TREE = 0  # given processes, and whatever they start
    CGROUP = 1
    ALL = 2


class Event(enum.IntEnum):
    JOIN = 0
    FORK = 1
    EXEC = 2
    EXIT = 3
    THREAD_EXIT = 4
    HOLD = 5
    HOLD_EXPIRED = 6
    UNKNOWN_CODE = 7  # a sample's stack went through it
    LEAVE = 8  # it was moved out of the cgroup


class Hook(enum.IntEnum):
    """A moment at which a thread is held for bpfsee."""

    START = 1  # a program's first instruction
    LOADER = 2  # libraries are mapped, and their constructors haven't run
    FORK = 3
    EXIT = 4
    SYMBOL = 5  # dlsym
    CATCH_UP = 7  # a child is born or reaped: bpfsee must have dealt with that before it goes on


class Loss(enum.IntEnum):
    """Each way in which the kernel side can drop something."""

    EVENT = 0
    PROCESS = 1
    THREAD = 2
    OUTSIDE_NAMESPACE = 3
    HOLD = 4
    STACK = 5
    ROW = 6
    BLOCK = 7
    STACK_DEPTH = 8


def macros(prefix: str, numbers: type[enum.IntEnum]) -> dict[str, int]:
    return {f"{prefix}_{member.name}": member.value for member in numbers}


MACROS = {
    **macros("SCOPE", Scope),
    **macros("EVENT", Event),
    **macros("HOOK", Hook),
    **macros("LOSS", Loss),
    "LOSS_KINDS": len(Loss),
}
