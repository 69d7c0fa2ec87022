"""The way into this engine: a session, with the collector that the options ask for."""

from typing import TYPE_CHECKING, Any, cast

from bpfsee.analysis.options import R, TraceOptions
from bpfsee.engines.preload.collector import Collector
from bpfsee.engines.preload.session import Session
from bpfsee.errors import UsageError
from bpfsee.processes.target import Target

if TYPE_CHECKING:
    from bpfsee.analysis.calls.options import CallsOptions
    from bpfsee.analysis.leaks.options import LeaksOptions


def open_trace(options: TraceOptions[R], target: Target) -> Session[R]:
    return Session(collector_for(options, target), target)


def collector_for(options: TraceOptions[Any], target: Target) -> Collector[Any]:
    """Imports only the collector that is used, to start sooner."""
    if options.kind == "leaks":
        from bpfsee.engines.preload.leaks.collector import LeaksCollector

        return LeaksCollector(cast("LeaksOptions", options), target)
    if options.kind == "calls":
        from bpfsee.engines.preload.calls.collector import CallsCollector

        return CallsCollector(cast("CallsOptions", options))
    raise UsageError("the preload engine can't record this.")
