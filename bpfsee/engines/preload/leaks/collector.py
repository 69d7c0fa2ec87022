"""The collector of `bpfsee leaks`. It starts the command before it imports what is slow."""

import functools
from typing import TYPE_CHECKING

from bpfsee.analysis.leaks.options import LeaksOptions
from bpfsee.engines.preload.arena import Arena
from bpfsee.engines.preload.collector import Collector, Trace
from bpfsee.engines.preload.images import Image
from bpfsee.engines.preload.leaks.settings import write_settings
from bpfsee.native.build import LEAKS_LIBRARY
from bpfsee.processes.target import Target
from bpfsee.results.leaks import CHECKS, LeaksResult

if TYPE_CHECKING:
    from bpfsee.analysis.leaks.analysis import LeakAnalysis


class LeaksCollector(Collector[LeaksResult]):
    library = LEAKS_LIBRARY

    def __init__(self, options: LeaksOptions, target: Target) -> None:
        self._options, self._target = options, target
        self.max_overhead = options.max_overhead or 0

    @functools.cached_property
    def _analysis(self) -> "LeakAnalysis":
        from bpfsee.analysis.leaks.analysis import LeakAnalysis

        return LeakAnalysis(self._options, self._target, CHECKS)

    def prepare(self, arena: Arena) -> None:
        write_settings(arena, self._options)
        if self._options.suppressions:  # A bad file must be refused before the command runs.
            _ = self._analysis

    def start(self, trace: Trace) -> None:
        from bpfsee.engines.preload.leaks.heaps import Heaps

        self._heaps = Heaps(trace, self._options, self._analysis)

    def began(self, image: Image) -> None:
        self._heaps.began(image)

    def notice(self, image: Image) -> None:
        self._heaps.notice(image)

    def waiting(self, image: Image) -> None:
        self._heaps.waiting(image)

    def ended(self, image: Image) -> None:
        self._heaps.ended(image)

    def tick(self) -> None:
        self._heaps.sample()
        self._heaps.name_ahead()

    def progress(self) -> str:
        return f"{self._heaps.live_bytes():,} bytes in use"

    def overhead_ns(self) -> int:
        return self._heaps.overhead_ns()

    def finish(self) -> None:
        self._heaps.finish()

    def result(self) -> LeaksResult:
        return self._heaps.result()
