"""What every engine offers: a trace of one target, which ends in a result."""

from typing import Protocol, TypeVar

from bpfsee.engines.observer import Observer
from bpfsee.processes.launch import Child
from bpfsee.results.common import Result

R = TypeVar("R", bound=Result)


class EngineTrace(Protocol[R]):
    """An engine's `engine.open_trace(options, target)` is a context manager that gives this."""

    child: Child | None  # a launched command, which waits just before its execve

    def run(self, observer: Observer[R] | None = None) -> R:
        """Starts the command, if there is one, and traces to the end."""
