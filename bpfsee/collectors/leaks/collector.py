"""Follows each image's heap from its first allocation to its verdict."""

import heapq
import time
from collections.abc import Callable, Sequence
from typing import Any

from bpfsee.collectors.leaks import allocators, report
from bpfsee.collectors.leaks.capture import Capture, Capturer
from bpfsee.collectors.leaks.history import Series, steady_growth
from bpfsee.collectors.leaks.options import LeaksOptions
from bpfsee.collectors.leaks.verdicts import Case, Unfreed, Verdicts
from bpfsee.heap import suppressions
from bpfsee.heap.distribution import is_distribution_file
from bpfsee.heap.scan import ScanError
from bpfsee.kernel.shared import Event, Hook, macros
from bpfsee.results.leaks import AllocationSite, GrowingSite, HeapSample, LeaksResult
from bpfsee.targets.privileges import as_caller
from bpfsee.targets.ptrace import PauseError
from bpfsee.targets.target import Target
from bpfsee.tracing.collector import Collector, Insight, Trace
from bpfsee.tracing.gaps import Gaps
from bpfsee.tracing.images import Image, News
from bpfsee.tracing.linker import Probe
from bpfsee.tracing.modules import Module
from bpfsee.tracing.tally import Owner, Owners, Tally

_BUSIEST = 100  # by allocations, and as many by bytes
_LiveKey = tuple[int, int, int]  # an image, a function and a stack


class _ByExecutable(Owners):
    def of(self, image: Image) -> Owner:
        return Owner(None, image.exe)


class LeaksCollector(Collector[LeaksResult]):
    source = "leaks.c"
    has_probes = True
    libraries = ("libc.so.6",)
    insight = Insight.STACKS

    def __init__(self, options: LeaksOptions, target: Target) -> None:
        self._options, self._target = options, target
        with as_caller():
            self._rules = suppressions.load(options.suppressions)
        self.hooks = (Hook.LOADER, Hook.EXIT) if options.scan else (Hook.LOADER,)
        self.max_overhead = options.max_overhead or 0
        self._counts_live = options.live or not target.launch or bool(target.duration)
        self._probes: dict[tuple[Module, bool], list[Probe]] = {}
        self._modules: set[Module] = set()
        self._imported: set[str] = set()
        self._watches_mappings = False
        self._untraceable: dict[str, str] = {}  # executables, and why
        self._has_unseen_blocks: set[Image] = set()
        self._closed: set[Image] = set()
        self._frees = self._peak_bytes = 0
        self._heap: Series[int] = Series(45_000_000, 400)
        self._growth: Series[dict[_LiveKey, int]] = Series(240_000_000, 12)
        self._capturer: Capturer | None = None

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
        self._accounts = trace.program["accounts"]
        self._origins = Tally(trace.program["origins"], trace.images, _ByExecutable(False, False))
        self._allocators = allocators.Allocators(trace)
        self._capturer = Capturer(trace.program)
        self._verdicts = Verdicts(trace)

    def notice(self, image: Image) -> None:
        for module in set(image.modules) - self._modules:
            self._modules.add(module)
            self._imported |= module.elf.imports
            if allocators.has_allocator(module) and not allocators.is_glibc(module):
                self._watch_mappings(module)
        self._check_allocators(image)
        self.began(image)

    def probes(self, module: Module) -> Sequence[Probe]:
        key = (module, self.trace.avoids_return_probes)
        if key not in self._probes:
            self._probes[key] = self._allocators.probes(module)
        return self._probes[key]

    def began(self, image: Image) -> None:
        if self._capturer and self._options.scan and not self._target.is_open:
            self._capturer.keep_memory(image)

    def lost_track(self, image: Image) -> None:
        """Its blocks may have been freed unseen, so none of them can be called lost."""
        self._has_unseen_blocks.add(image)
        self._verdicts.add(Case(image, 0, is_reported=False))
        self._verdicts.settle(make_room=True)

    def exiting(self, image: Image, tid: int, release: Callable[[], None]) -> None:
        capturer = self._capturer
        assert capturer
        try:
            self._close(image, lambda: capturer.at_exit(image, tid, release), can_retry=True)
        finally:
            if image in self._closed:
                capturer.let_go(image)

    def ended(self, image: Image, news: News | None) -> None:
        capturer = self._capturer
        assert capturer
        if news and news.kind == Event.EXEC:  # valgrind, too, drops the heap that exec discards
            self._verdicts.add(Case(image, self._live_blocks(image), is_reported=False))
        else:
            self._close(image, lambda: capturer.after_death(image))
        capturer.let_go(image)
        self._fold_account(image)
        self._accounts.delete(image.number)
        self._closed.discard(image)
        self._has_unseen_blocks.discard(image)

    def retire(self, images: list[Image]) -> None:
        assert self._capturer
        self._origins.retire(images)
        self._capturer.forget(images)

    def tick(self) -> None:
        at_ns = time.monotonic_ns() - self.trace.began_ns
        self._heap.offer(at_ns, self._live_bytes)
        if self._counts_live:
            self._growth.offer(at_ns, lambda: {k: size for k, (_, size) in self._live().items()})
        self._verdicts.settle_if_due()

    def overhead_ns(self) -> int:
        return self._capturer.paused_ns if self._capturer else 0

    def progress(self) -> str:
        return f"{self._live_bytes():,} bytes in use"

    def finish(self) -> None:
        capturer = self._capturer
        assert capturer
        for image in self.trace.images:
            self._close(image, lambda i=image: capturer.running(i, self._options.max_pause))  # type: ignore[misc]
            capturer.let_go(image)
            if len(self.trace.images) > 1:  # or their copies could fill our memory
                self._verdicts.settle_if_due()

    def close(self) -> None:
        if self._capturer:
            self._capturer.close()

    def result(self) -> LeaksResult:
        trace, capturer = self.trace, self._capturer
        assert trace.stacks and capturer
        self._verdicts.settle(make_room=trace.is_running)
        unfreed = self._verdicts.unfreed + self._not_yet_judged()
        origins = list(self._origins.rows())
        busiest = {
            (owner.comm or "", *origin): counters
            for field in ("allocations", "bytes")
            for owner, origin, counters in heapq.nlargest(_BUSIEST, origins, lambda r: r[2][field])
        }
        growing = [
            (image, origin, growth)
            for (number, *origin), *growth in steady_growth(self._growth.samples)
            if (image := trace.images.get(number))
        ]
        wanted = [(each.function, each.stack) for each in unfreed]
        wanted += [(function, stack) for _, function, stack in busiest]
        wanted += [(origin[0], origin[1]) for _, origin, _ in growing]
        names = report.name_origins(wanted, trace.stacks, self._allocators.frames)
        files = [] if self._target.processes.include else self._files()
        sites = report.leak_sites(unfreed, names, files)
        hits = suppressions.apply(self._rules, sites)
        accounts = self._open_accounts()
        result = LeaksResult(
            allocations=sum(counters["allocations"] for *_, counters in origins),
            allocated_bytes=sum(counters["bytes"] for *_, counters in origins),
            frees=self._frees + sum(int(each["frees"]) for each in accounts),
            peak_bytes=max([self._peak_bytes, *(int(each["peak_bytes"]) for each in accounts)]),
            allocators=sorted(
                {self._allocators.frames[f].module or "" for _, (f, _), _ in origins}
            ),
            totals=report.totals_of(sites),
            sites=sites,
            busiest=[
                AllocationSite(
                    exe=exe,
                    allocations=counters["allocations"],
                    bytes=counters["bytes"],
                    stack=names[function, stack][0],
                    cut=names[function, stack][1],
                )
                for (exe, function, stack), counters in busiest.items()
            ],
            growing=[
                GrowingSite(
                    pid=image.pid,
                    exe=image.exe,
                    bytes=int(size),
                    bytes_per_second=int(rate),
                    steadiness=round(steadiness, 2),
                    stack=names[origin[0], origin[1]][0],
                )
                for image, origin, (size, rate, steadiness) in sorted(
                    growing, key=lambda g: -g[2][1]
                )
            ],
            heap_over_time=[HeapSample(*sample) for sample in self._heap.samples],
            suppressions=hits,
            pause_ns=capturer.longest_pause_ns,
        )
        self._note_untraceable(result, files)
        return result

    def _close(self, image: Image, capture: Callable[[], Capture], can_retry: bool = False) -> None:
        """Queues an image's blocks for their verdict, once."""
        if image in self._closed:
            return
        case = Case(
            image, self._live_blocks(image), is_reported=self.trace.images.is_reported(image)
        )
        try:
            if case.blocks and case.is_reported and self._options.scan:
                case.capture = capture()
        except (ScanError, PauseError) as error:
            if can_retry:  # once it is dead, nothing has to be paused
                return
            advice = str(error).rstrip(".")
            advice += ". Raise --max-pause." if "took over" in advice else "."
            cause = "processes were not scanned, so their blocks have no verdict"
            self.trace.gaps.add(cause, advice[0].upper() + advice[1:], name=image.comm)
        case.has_whole_history = image.origin == Event.EXEC and not (
            image.is_late or image in self._has_unseen_blocks or self.trace.drops_events
        )
        self._closed.add(image)
        if case.blocks or self._watches_mappings:
            self._verdicts.add(case)

    def _check_allocators(self, image: Image) -> None:
        modules = image.modules
        if not self.trace.images.is_reported(image):
            return
        exe = image.real_exe or image.exe
        if any(map(allocators.is_sanitizer, modules)):
            self._untraceable[exe] = "A sanitizer has its own; use LeakSanitizer, or a plain build."
        elif any(m.is_static_program for m in modules) and not any(
            map(allocators.has_allocator, modules)
        ):
            self._untraceable[exe] = "It is stripped, or has no malloc, as Go programs don't."
        for module in filter(allocators.has_allocator, modules):
            for name in allocators.unfollowed_functions(module, self._imported):
                self._has_unseen_blocks.add(image)
                self._untraceable[exe] = f"Blocks from {name} of {module.name} are not followed."

    def _note_untraceable(self, result: LeaksResult, files: list[str]) -> None:
        gaps = Gaps()
        for exe, reason in self._untraceable.items():
            is_beside_the_point = report.any_is_users(files) and is_distribution_file(exe)
            cause = "the allocator of a program can't be traced"
            gaps.add(cause, reason, name=exe, incomplete=not is_beside_the_point)
        gaps.add_to(result)

    def _watch_mappings(self, allocator: Module) -> None:
        program, stacks = self.trace.program, self.trace.stacks
        assert stacks
        if allocator.elf.soname and not allocator.has_c_library:  # all its code is the allocator's
            program["allocator_modules"].put(stacks.number_of(allocator), 1)
        if self._options.scan and not self._watches_mappings:
            self._watches_mappings = True
            program.attach_tracepoint("sys_exit", "on_mapped")

    def _files(self) -> list[str]:
        return [module.elf.path for module in self._modules if not module.is_vdso]

    def _live_blocks(self, image: Image) -> int:
        account = self._accounts.get(image.number)
        return 0 if account is None else int(account["live_blocks"])

    def _open_accounts(self) -> list[Any]:
        images = self.trace.images
        accounts = (self._accounts.get(i.number) for i in images if images.is_reported(i))
        return [account for account in accounts if account is not None]

    def _live_bytes(self) -> int:
        return sum(int(account["live_bytes"]) for account in self._open_accounts())

    def _fold_account(self, image: Image) -> None:
        account = self._accounts.get(image.number)
        if account is not None and self.trace.images.is_reported(image):
            self._frees += int(account["frees"])
            self._peak_bytes = max(self._peak_bytes, int(account["peak_bytes"]))

    def _live(self) -> dict[_LiveKey, tuple[int, int]]:
        """Blocks and bytes, for each origin in a running process that has any."""
        keys, origins = self.trace.program["origins"].items()
        blocks = (origins["allocations"] - origins["freed_blocks"]).view("i8")
        sizes = (origins["bytes"] - origins["freed_bytes"]).view("i8")
        images = self.trace.images
        numbers = {image.number for image in images if images.is_reported(image)}
        rows = zip(*(column[blocks > 0].tolist() for column in (keys, blocks, sizes)), strict=True)
        return {key: (count, size) for key, count, size in rows if key[0] in numbers}

    def _not_yet_judged(self) -> list[Unfreed]:
        live = self._live() if self._counts_live and self.trace.is_running else {}
        return [
            Unfreed(image.pid, image.exe, image.real_exe, "unknown", function, stack, *amount, [])
            for (number, function, stack), amount in live.items()
            if (image := self.trace.images.get(number)) and image not in self._closed
        ]
