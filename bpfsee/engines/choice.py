"""Chooses the engine for a trace, and opens it."""

import importlib
from contextlib import AbstractContextManager

from bpfsee.analysis.options import R, TraceOptions
from bpfsee.engines.trace import EngineTrace
from bpfsee.errors import UsageError
from bpfsee.processes.privileges import ensure_root
from bpfsee.processes.target import Target

ENGINES = ("probes",)


def choose_engine(options: TraceOptions[R], target: Target) -> str:
    """If the engine needs root, the command line starts over through sudo."""
    if options.engine not in (None, *ENGINES):
        raise UsageError(f"no engine {options.engine!r}. There are: {', '.join(ENGINES)}.")
    ensure_root("tracing with BPF")
    return "probes"


def open_trace(
    engine: str, options: TraceOptions[R], target: Target
) -> AbstractContextManager[EngineTrace[R]]:
    """Imports only the engine that is used, because importing one is slow."""
    module = importlib.import_module(f"bpfsee.engines.{engine}.engine")
    trace: AbstractContextManager[EngineTrace[R]] = module.open_trace(
        options, options.prepare(target)
    )
    return trace
