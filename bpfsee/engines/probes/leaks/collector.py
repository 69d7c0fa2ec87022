"""Follows each image's heap from its first allocation to its verdict."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

from bpfsee.analysis.heap.memory import ScanError, ScanTimeoutError
from bpfsee.analysis.leaks import suppression_files
from bpfsee.analysis.leaks.options import LeaksOptions
from bpfsee.binaries.modules import Module
from bpfsee.engines.probes.collector import Collector, Insight, Trace
from bpfsee.engines.probes.following.images import Image, News
from bpfsee.engines.probes.following.linker import Probe
from bpfsee.engines.probes.kernel.shared import Event, Hook, macros
from bpfsee.engines.probes.leaks import allocators
from bpfsee.engines.probes.leaks.accounts import Accounts
from bpfsee.engines.probes.leaks.capture import Capture, Capturer
from bpfsee.engines.probes.leaks.coverage import Coverage
from bpfsee.engines.probes.leaks.history import History
from bpfsee.engines.probes.leaks.report import Report
from bpfsee.engines.probes.leaks.verdicts import Case, Unfreed, Verdicts
from bpfsee.processes.privileges import as_caller
from bpfsee.processes.ptrace import PauseError
from bpfsee.processes.target import Target
from bpfsee.results.garbage import no_collections
from bpfsee.results.leaks import LeaksResult

# A block that is freed this soon after a scan was in use, though its pointer was in a pipe.
_GRACE_SECONDS = 0.1


class LeaksCollector(Collector[LeaksResult]):
    source = "leaks.c"
    has_probes = True
    libraries = ("libc.so.6",)
    insight = Insight.STACKS

    def __init__(self, options: LeaksOptions, target: Target) -> None:
        self._options, self._target = options, target
        with as_caller():
            self._rules = suppression_files.load(options.suppressions)
        self._keeps_memory = options.scan and not target.is_open
        self.hooks = (
            Hook.LOADER,
            *[Hook.EXIT] * options.scan,
            *[Hook.CATCH_UP] * self._keeps_memory,
        )
        self.max_overhead = options.max_overhead or 0
        self._counts_live = options.live or not target.launch or bool(target.duration)
        self._coverage = Coverage()
        self._has_unseen_blocks: set[Image] = set()
        self._closed: set[Image] = set()
        self._cleanup = contextlib.ExitStack()

    def defines(self) -> dict[str, int]:
        options = self._options
        return {
            **macros("SITE", allocators.SiteKind),
            "LIVE_COUNTS": self._counts_live,
            "MAX_BLOCKS": options.max_blocks,
            "MAX_STACKS": options.max_stacks,
            "MAX_ROWS": options.max_rows,
        }

    def start(self, trace: Trace) -> None:
        super().start(trace)
        self._accounts = Accounts(trace)
        self._allocators = allocators.Allocators(trace)
        self._capturer = Capturer(trace.program, self._accounts)
        self._cleanup.callback(self._capturer.close)
        self._history = History(self._accounts, self._counts_live)
        self._verdicts = Verdicts(trace)

    def notice(self, image: Image) -> None:
        if not self._coverage.notice(image, self.trace.images.is_reported(image)):
            self._has_unseen_blocks.add(image)
        if self._options.scan and image.origin == Event.EXEC:
            self._verdicts.regions.watch(image)
        self.began(image)

    def probes(self, module: Module) -> Sequence[Probe]:
        return self._allocators.probes(module)

    def began(self, image: Image) -> None:
        if self._keeps_memory and image not in self._closed:
            self._capturer.keep_memory(image)

    def lost_track(self, image: Image) -> None:
        """Its blocks may have been freed unseen, so none of them can be called lost."""
        self._has_unseen_blocks.add(image)
        self._verdicts.add(Case(image, 0, is_reported=False))
        self._verdicts.settle(make_room=True)

    def exiting(self, image: Image, tid: int, release: Callable[[], None]) -> None:
        capture = functools.partial(self._capturer.at_exit, image, tid, release)
        self._close(image, capture, can_retry=self._capturer.keeps(image))

    def ended(self, image: Image, news: News | None) -> None:
        if news and news.kind == Event.EXEC:  # valgrind, too, drops the heap that exec discards
            self._verdicts.add(Case(image, self._accounts.live_blocks(image), is_reported=False))
        else:
            self._close(image, functools.partial(self._capturer.after_death, image))
        self._capturer.let_go(image)
        self._accounts.end(image)
        self._closed.discard(image)
        self._has_unseen_blocks.discard(image)

    def retire(self, images: list[Image]) -> None:
        self._accounts.retire(images)
        self._capturer.forget(images)

    def tick(self) -> None:
        self._history.sample(time.monotonic_ns() - self.trace.began_ns)
        self._verdicts.settle_if_due()

    def overhead_ns(self) -> int:
        return self._capturer.paused_ns

    def progress(self) -> str:
        return f"{self._accounts.live_bytes():,} bytes in use"

    def finish(self) -> None:
        limit = self._options.max_pause
        for image in self.trace.images:
            if self._verdicts.is_crowded():  # their copies could fill our memory
                self._verdicts.settle(make_room=True)
            self._close(image, functools.partial(self._capturer.running, image, limit))
        if self._capturer.longest_pause_ns is not None:
            time.sleep(_GRACE_SECONDS)

    def close(self) -> None:
        self._cleanup.close()

    @no_collections()
    def result(self) -> LeaksResult:
        trace, accounts = self.trace, self._accounts
        self._verdicts.settle(make_room=trace.is_running)
        excuses_distribution = not self._target.processes.include
        result = Report(trace, self._allocators.frames).make(
            self._verdicts.unfreed + self._not_yet_judged(),
            accounts.volumes(),
            list(self._history.growing()),
            self._rules,
            lambda: excuses_distribution and self._coverage.has_own_code(),
        )
        accounts.add_totals_to(result)
        result.heap_over_time = self._history.heap()
        result.pause_ns = self._capturer.longest_pause_ns
        self._coverage.add_gaps_to(result, excuses_distribution)
        return result

    def _close(self, image: Image, capture: Callable[[], Capture], can_retry: bool = False) -> None:
        """Queues an image's blocks for their verdict, once."""
        if image in self._closed:
            return
        blocks = self._accounts.live_blocks(image)
        is_reported = self.trace.images.is_reported(image)
        case = Case(image, blocks, is_reported=is_reported and blocks > 0)
        if not case.is_reported:
            self._accounts.close(image)
        elif self._options.scan:
            try:
                case.capture = capture()
            except (ScanError, PauseError) as error:
                if can_retry:  # once it is dead, nothing has to be paused
                    return
                self._note_unscanned(image, error)
        case.has_whole_history = image.origin == Event.EXEC and not (
            image.is_late or image in self._has_unseen_blocks or self.trace.drops_events
        )
        self._closed.add(image)
        self._capturer.let_go(image)
        if blocks or self._verdicts.regions.is_watching:
            self._verdicts.add(case)

    def _note_unscanned(self, image: Image, error: Exception) -> None:
        reason = str(error).rstrip(".")
        remedy = " Raise --max-pause." if isinstance(error, ScanTimeoutError) else ""
        cause = "processes were not scanned, so their blocks have no verdict"
        self.trace.gaps.add(cause, f"{reason[0].upper()}{reason[1:]}.{remedy}", name=image.comm)

    def _not_yet_judged(self) -> list[Unfreed]:
        if not (self._counts_live and self.trace.is_running):
            return []
        return [
            Unfreed(image.pid, image.exe, image.real_exe, "unknown", origin, blocks, size, [])
            for (number, origin), blocks, size in self._accounts.holdings()
            if (image := self.trace.images.get(number)) and image not in self._closed
        ]
