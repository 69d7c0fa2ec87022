"""Chooses the engine for a trace, and opens it."""

import importlib
import os
from contextlib import AbstractContextManager

from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.analysis.leaks.options import LeaksOptions
from bpfsee.analysis.options import R, TraceOptions
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.engines.probes.kernel.bcc import is_bcc_installed
from bpfsee.engines.trace import EngineTrace
from bpfsee.errors import UsageError
from bpfsee.processes.bpf_rights import obstacle_to_bpf
from bpfsee.processes.privileges import ensure_root
from bpfsee.processes.target import Target

# For each kind of options, the engine that watches a launched command without privileges.
_UNPRIVILEGED: dict[type, str] = {
    CallsOptions: "preload",
    LeaksOptions: "preload",
    SyscallsOptions: "ptrace",
}
ENGINES = ("probes", *dict.fromkeys(_UNPRIVILEGED.values()))


def choose_engine(options: TraceOptions[R], target: Target) -> str:
    """If the engine needs root, the command line starts over through sudo."""
    wanted, unprivileged = options.engine, _UNPRIVILEGED.get(type(options))
    if wanted not in (None, "probes", unprivileged):
        known = " and ".join(filter(None, ("probes", unprivileged)))
        raise UsageError(f"there is no engine {wanted!r} for this command. It has {known}.")
    if wanted and wanted == unprivileged:
        if not target.launch:
            raise UsageError(f"the {wanted} engine watches only `-- COMMAND`. Leave --engine out.")
        return wanted
    if not wanted and unprivileged and target.launch and not can_use_probes():
        reason = _obstacle_to(unprivileged, target.launch.argv)
        if not reason or os.geteuid() == 0:  # sudo has nothing more to give root.
            return unprivileged
        ensure_root(f"tracing a program that {reason}")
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


def can_use_probes() -> bool:
    return os.geteuid() == 0 and is_bcc_installed() and not obstacle_to_bpf()


def _obstacle_to(engine: str, argv: tuple[str, ...]) -> str | None:
    from bpfsee.faults.executables import obstacle

    return obstacle(argv[0]) if engine == "preload" and argv else None
