"""A trace from start to result, with faults if they are asked for."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from bpfsee.errors import UsageError
from bpfsee.results.common import Result
from bpfsee.targets.launch import Child
from bpfsee.targets.privileges import ensure_root
from bpfsee.targets.target import Target
from bpfsee.tracing.observer import Observer

if TYPE_CHECKING:
    from bpfsee.faults.plan import FaultPlan
    from bpfsee.faults.run import FaultedRun
    from bpfsee.tracing.collector import Collector
    from bpfsee.tracing.session import Session

R = TypeVar("R", bound=Result)


class Options(Protocol[R]):
    def collector(self, target: Target) -> "Collector[R]": ...


@dataclass
class Run(Generic[R]):
    """A trace that is ready to begin. Its command, if it has one, waits just before execve."""

    child: Child | None
    _session: "Session[R]"
    _faults: "FaultedRun | None"

    def watch(self, observer: Observer[R] | None = None) -> R:
        """Traces to the end. A command may outlive a trace that has a duration or a budget."""
        result = self._session.run(observer)
        if self._faults:
            self._faults.add_summary_to(result)
        return result


@contextlib.contextmanager
def start(
    options: Options[R], target: Target, faults: "FaultPlan | None" = None
) -> Iterator[Run[R]]:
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
        session = cleanup.enter_context(Session(options.collector(target), target))
        yield Run(session.child, session, faulted_run)
