"""bpfsee from Python. Each function returns the result that its command reports.

from bpfsee import api

assert api.leaks(["./app", "input.txt"]).passes
assert sum(row.calls for row in api.syscalls(["./app"]).syscalls) <= 100
"""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from bpfsee.collectors.calls.options import CallsOptions
from bpfsee.collectors.leaks.options import LeaksOptions
from bpfsee.errors import BpfseeError, UsageError
from bpfsee.results.calls import CallsResult
from bpfsee.results.common import Result
from bpfsee.results.leaks import LeaksResult
from bpfsee.results.syscalls import SyscallsResult
from bpfsee.targets.launch import Child, Launch
from bpfsee.targets.privileges import ensure_root
from bpfsee.targets.target import Target

if TYPE_CHECKING:
    from bpfsee.collectors.syscalls.options import SyscallsOptions
    from bpfsee.faults.plan import FaultPlan
    from bpfsee.faults.run import FaultedRun
    from bpfsee.kernel.program import Program
    from bpfsee.tracing.collector import Collector
    from bpfsee.tracing.observer import Observer
    from bpfsee.tracing.session import Session

__all__ = [
    "BpfseeError",
    "CallsOptions",
    "Launch",
    "LeakChecker",
    "LeaksOptions",
    "SyscallsOptions",
    "Target",
    "calls",
    "leaks",
    "start",
    "syscalls",
]

R = TypeVar("R", bound=Result)
Traceable = Target | Launch | Sequence[str]


class Options(Protocol[R]):
    def collector(self, target: Target) -> "Collector[R]": ...


def calls(
    target: Traceable, options: CallsOptions | None = None, faults: "FaultPlan | None" = None
) -> CallsResult:
    return _trace(options or CallsOptions(), target, faults)


def syscalls(
    target: Traceable, options: "SyscallsOptions | None" = None, faults: "FaultPlan | None" = None
) -> SyscallsResult:
    from bpfsee.collectors.syscalls.options import SyscallsOptions

    return _trace(options or SyscallsOptions(), target, faults)


def leaks(
    target: Traceable, options: LeaksOptions | None = None, faults: "FaultPlan | None" = None
) -> LeaksResult:
    return _trace(options or LeaksOptions(), target, faults)


class Run(Generic[R]):
    """A trace that is ready to begin. Its command, if it has one, waits just before execve."""

    def __init__(self, session: "Session[R]", faults: "FaultedRun | None") -> None:
        self._session, self._faults = session, faults
        self.child: Child | None = session.child

    def watch(self, observer: "Observer[R] | None" = None) -> R:
        """Traces to the end. A command may outlive a trace that has a duration or a budget."""
        result = self._session.run(observer)
        if self._faults:
            self._faults.add_summary_to(result)
        return result


@contextlib.contextmanager
def start(
    options: Options[R],
    target: Traceable,
    faults: "FaultPlan | None" = None,
    program: "Program | None" = None,
) -> Iterator[Run[R]]:
    """For following a trace as it runs, as the command line does."""
    target = _as_target(target)
    if faults and not target.launch:
        raise UsageError("faults can be injected only into `-- COMMAND`.")
    ensure_root("tracing with BPF")
    from bpfsee.tracing.session import Session

    with contextlib.ExitStack() as cleanup:
        faulted_run = None
        if faults and target.launch:
            from bpfsee.faults.run import faulted

            faulted_run = cleanup.enter_context(faulted(faults, target.launch, target.processes))
            target = replace(target, launch=faulted_run.launch)
        session = cleanup.enter_context(Session(options.collector(target), target, program))
        yield Run(session, faulted_run)


class LeakChecker:
    """A context manager that compiles once, and then checks any number of commands in turn."""

    def __init__(self, options: LeaksOptions | None = None) -> None:
        self._options = options or LeaksOptions()
        self._program: Program | None = None
        self._turn = threading.Lock()

    def __enter__(self) -> "LeakChecker":
        ensure_root("checking for leaks")
        return self

    def __exit__(self, *exception: object) -> None:
        if self._program:
            self._program.close()

    def run(self, command: Launch | Sequence[str], timeout: float | None = None) -> LeaksResult:
        """A command that outlasts the timeout is killed, and its result's `exit` is None."""
        from bpfsee.tracing.session import compile_for

        target = replace(_as_target(command), duration=timeout)
        with self._turn:
            if self._program is None:
                self._program = compile_for(self._options.collector(target), target)
            self._program.clear()
            with start(self._options, target, program=self._program) as run:
                try:
                    return run.watch()
                finally:
                    if run.child and run.child.poll() is None:
                        run.child.send_signal(signal.SIGKILL)
                        run.child.wait()


def _trace(options: Options[R], target: Traceable, faults: "FaultPlan | None") -> R:
    with start(options, target, faults) as run:
        result = run.watch()
        if run.child:
            run.child.wait()
    return result


def _as_target(target: Traceable) -> Target:
    if isinstance(target, Target):
        return target
    if isinstance(target, str | bytes):
        raise UsageError(f"give the command as a list of words, not as {target!r}.")
    launch = target if isinstance(target, Launch) else Launch(tuple(map(str, target)))
    return Target(launch=replace(launch, foreground=False))
