"""Gives up return probes where a debugger would see them in its backtraces, or strace their
system calls."""

import time
from typing import Any

from bpfsee.engines.probes.collector import Collector, Trace
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.kernel.shared import Event
from bpfsee.processes import procfs

_POLL_SECONDS = 0.25


class Debuggers:
    def __init__(self, trace: Trace, collector: Collector[Any]) -> None:
        self._trace, self._collector = trace, collector
        self._polled = 0.0

    def notice(self, image: Image) -> None:
        programs = (module.elf for module in image.modules if module.elf.path == image.real_exe)
        if self._uses_return_probes() and (
            any("ptrace" in program.imports for program in programs)
            or (image.origin == Event.JOIN and procfs.is_debugged(image.pid))
        ):
            self._trace.avoid_return_probes(self._collector.probes)

    def poll(self) -> None:
        """No event tells that one has attached to a running process."""
        trace = self._trace
        if trace.target.launch or time.monotonic() < self._polled + _POLL_SECONDS:
            return
        self._polled = time.monotonic()
        pids = (image.pid for image in trace.images if image.has_own_links)
        if self._uses_return_probes() and any(map(procfs.is_debugged, pids)):
            trace.avoid_return_probes(self._collector.probes)

    def _uses_return_probes(self) -> bool:
        return self._collector.has_probes and not self._trace.avoids_return_probes
