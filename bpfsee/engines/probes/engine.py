"""The way into this engine: a session, with the collector that the options ask for."""

from typing import Any

from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.analysis.leaks.options import LeaksOptions
from bpfsee.analysis.options import R, TraceOptions
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.engines.probes.collector import Collector
from bpfsee.engines.probes.session import Session
from bpfsee.processes.target import Target


def open_trace(options: TraceOptions[R], target: Target) -> Session[R]:
    return Session(collector_for(options, target), target)


def collector_for(options: TraceOptions[Any], target: Target) -> Collector[Any]:
    """Imports only the collector that is used, to start sooner."""
    if isinstance(options, LeaksOptions):
        from bpfsee.engines.probes.leaks.collector import LeaksCollector

        return LeaksCollector(options, target)
    if isinstance(options, SyscallsOptions):
        from bpfsee.engines.probes.syscalls.collector import SyscallsCollector

        return SyscallsCollector(options, target)
    assert isinstance(options, CallsOptions)
    if options.sample:
        from bpfsee.engines.probes.calls.sampled import SampleCollector

        return SampleCollector(options, target)
    from bpfsee.engines.probes.calls.exact import CallsCollector

    return CallsCollector(options, target)
