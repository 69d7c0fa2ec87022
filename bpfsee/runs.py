"""A trace from start to result, with faults if they are asked for."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic

from bpfsee import arch
from bpfsee.analysis.options import R, TraceOptions
from bpfsee.engines.choice import choose_engine, offer_cheaper_engine, open_trace
from bpfsee.engines.observer import Observer
from bpfsee.engines.trace import EngineTrace
from bpfsee.errors import UsageError
from bpfsee.processes.launch import Child
from bpfsee.processes.selection import Roster
from bpfsee.processes.target import Target

if TYPE_CHECKING:
    from bpfsee.faults.plan import FaultPlan
    from bpfsee.faults.run import FaultedRun


@dataclass
class Run(Generic[R]):
    """A trace that is ready to begin. Its command, if it has one, waits just before execve."""

    child: Child | None
    roster: Roster
    _target: Target
    _trace: EngineTrace[R]
    _faults: "FaultedRun | None"

    def watch(self, observer: Observer[R] | None = None) -> R:
        """Traces to the end. A command may outlive a trace that has a duration or a budget."""
        given = observer or Observer()

        def update(result: R) -> None:
            result.ongoing = True
            given.update(result)

        result = self._trace.run(replace(given, update=update))
        self.roster.add_gaps_to(result)
        offer_cheaper_engine(result, self._target)
        if self._faults:
            self._faults.add_summary_to(result)
        return result


@contextlib.contextmanager
def start(
    options: TraceOptions[R], target: Target, faults: "FaultPlan | None" = None
) -> Iterator[Run[R]]:
    if faults and not target.launch:
        raise UsageError("faults can be injected only into `-- COMMAND`.")
    arch.require_support()
    engine = choose_engine(options, target)
    with contextlib.ExitStack() as cleanup:
        faulted_run = None
        if faults and target.launch:
            from bpfsee.faults.run import faulted

            faulted_run = cleanup.enter_context(faulted(faults, target.launch, target.processes))
            target = replace(target, launch=faulted_run.launch)
        roster = Roster(target.processes.include, target.processes.exclude)
        target = replace(target, processes=roster)
        trace = cleanup.enter_context(open_trace(engine, options, target))
        yield Run(trace.child, roster, target, trace, faulted_run)
