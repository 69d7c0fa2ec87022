"""Counts and times every call, with uprobes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.binaries.probe_plans import Function
from bpfsee.collectors.calls.choice import SYSTEM_LIBRARIES, Choice, Library
from bpfsee.collectors.calls.options import CallsOptions
from bpfsee.collectors.calls.probes import ProbeMaker, SiteKind, volume_of
from bpfsee.collectors.calls.rows import Counts
from bpfsee.kernel.shared import Hook, macros
from bpfsee.results.calls import CallsResult, FunctionRow
from bpfsee.targets.target import Target
from bpfsee.tracing.collector import Collector, Insight, Trace
from bpfsee.tracing.gaps import Gaps
from bpfsee.tracing.images import Image, News
from bpfsee.tracing.linker import Probe
from bpfsee.tracing.modules import Module
from bpfsee.tracing.tally import Owner, Owners, Tally

_DEFAULT_OVERHEAD_PERCENT = 10


@dataclass(eq=False)
class _Counted:
    """A function that has probes. Its place in the collector's list is its number."""

    library: Library
    function: Function
    probes: list[Probe] = field(default_factory=list)
    is_lifted: bool = False


class CallsCollector(Collector[CallsResult]):
    source = "calls.c"
    has_probes = True
    libraries = SYSTEM_LIBRARIES
    hooks = (Hook.LOADER, Hook.SYMBOL)

    def __init__(self, options: CallsOptions, target: Target) -> None:
        self._options = options
        self._choice = Choice(options)
        self.insight = Insight.ADDRESSES if options.callers else Insight.MODULES
        default = 0 if target.launch else _DEFAULT_OVERHEAD_PERCENT
        self.max_overhead = default if options.max_overhead is None else options.max_overhead
        self._owners = Owners(options.by_process or target.is_open, target.is_open)
        self._counted: list[_Counted] = []
        self._numbers: dict[tuple[Module, str], int] = {}
        self._probes: dict[Module, tuple[object, list[Probe]]] = {}
        self._lifts = 0
        self._late: set[Owner] = set()

    def defines(self) -> dict[str, int]:
        options = self._options
        return {
            **macros("SITE", SiteKind),
            "TIMING": not options.count_only,
            "CALLERS": options.callers,
            "HISTOGRAM": options.histogram,
            "INTERNAL": options.internal,
            "MAX_ROWS": options.max_rows,
            "MAX_STACKS": 1,
        }

    def start(self, trace: Trace) -> None:
        super().start(trace)
        self._totals = Tally(trace.program["totals"], trace.images, self._owners)
        self._bars = Tally(trace.program["bars"], trace.images, self._owners)

    def notice(self, image: Image) -> None:
        for module in self._choice.take_in(image.modules, self.trace.gaps):
            if (library := self._choice.libraries[module]) or module.is_loader:
                self._load_callback_returns(module, is_loader=not library)

    def looked_up(self, name: str) -> None:
        self._choice.imported.add(name)

    def probes(self, module: Module) -> Sequence[Probe]:
        library = self._choice.libraries.get(module)
        if library is None:
            return ()
        state = (len(self._choice.imported), self._lifts, self.trace.avoids_return_probes)
        if module not in self._probes or self._probes[module][0] != state:
            self._probes[module] = state, self._plan(library)
        return self._probes[module][1]

    def ended(self, image: Image, news: News | None) -> None:
        if image.is_late and self.trace.images.is_reported(image):
            self._late.add(self._owners.of(image))

    def retire(self, images: list[Image]) -> None:
        self._totals.retire(images)
        if self._options.histogram:
            self._bars.retire(images)

    def relieve(self, spent_ns: NDArray[Any], allowed_ns: int) -> bool:
        """Lifts the dearest functions' probes, until the rest cost half of what is allowed."""
        linker = self.trace.linker
        sites = {
            counted: {linker.index_of(counted.library.module, probe) for probe in counted.probes}
            for counted in self._counted
            if not counted.is_lifted
        }

        def cost_ns(indexes: set[int | None]) -> int:
            return int(spent_ns[[index for index in indexes if index is not None]].sum())

        for counted in sorted(sites, key=lambda each: -cost_ns(sites[each])):
            if cost_ns(set().union(*sites.values())) <= allowed_ns / 2:
                break
            del sites[counted]
            counted.is_lifted = True
            self._lifts += 1
            self.trace.gaps.add(
                f"probes were lifted to keep the overhead under {self.max_overhead:g}%",
                "Their counts are lower bounds. Try --sample, or --max-overhead 0.",
                name="/".join(self._choice.label(counted.library, counted.function)),
            )
        linker.swap_probes(self.probes)
        return True

    def progress(self) -> str:
        return f"{sum(totals['calls'] for _, _, totals in self._totals.rows()):,} calls"

    def result(self) -> CallsResult:
        options = self._options
        rows = [
            counts.fill(
                FunctionRow(names=list(names), library=library, calls=0, **owner._asdict()),
                is_timed=not options.count_only,
            )
            for (owner, library, names), counts in self._gather().items()
        ]
        rows.sort(key=lambda row: (-(row.total_ns or 0), -(row.calls or 0), row.names))
        result = CallsResult(functions=rows)
        unmatched = Gaps()
        self._choice.add_gaps(unmatched)
        unmatched.add_to(result)
        return result

    def _gather(self) -> dict[tuple[Owner, str, tuple[str, ...]], Counts]:
        trace = self.trace
        alive = (
            image for image in trace.images if image.is_late and trace.images.is_reported(image)
        )
        late = self._late | set(map(self._owners.of, alive))
        drops_events = trace.drops_events
        gathered: dict[tuple[Owner, str, tuple[str, ...]], Counts] = {}

        def counts_of(owner: Owner, number: int) -> Counts:
            counted = self._counted[number]
            names = tuple(self._choice.label(counted.library, counted.function))
            counts = gathered.setdefault((owner, counted.library.module.name, names), Counts())
            volume = volume_of(counted.library, counted.function)
            counts.has_bytes = bool(volume and not (volume.result and self._options.count_only))
            counts.is_lower_bound |= counted.is_lifted or owner in late or drops_events
            return counts

        totals = list(self._totals.rows())
        if trace.stacks:
            trace.stacks.prepare(caller for _, (_, caller), _ in totals)
        for owner, (number, caller), counters in totals:
            counts = counts_of(owner, number)
            counts.totals.update(counters)
            if trace.stacks:
                stack = trace.stacks.frames_at(caller)
                counts.callers.setdefault(stack, Counter()).update(counters)
        for owner, (number, bar), counters in self._bars.rows():
            counts_of(owner, number).bars[bar] += counters["count"]
        return gathered

    def _plan(self, library: Library) -> list[Probe]:
        assert self.trace.costs
        maker = ProbeMaker(self._options, self.trace.costs, self.trace.avoids_return_probes)
        used = (each for each in library.functions if self._choice.is_used(library, each))
        entered = {0, *(address for function in used for address in function.addresses)}
        probes = []
        for function in library.functions:
            if not self._choice.wants(library, function):
                continue
            key = (library.module, function.names[0])
            is_new = key not in self._numbers
            if is_new:
                self._numbers[key] = len(self._counted)
                self._counted.append(_Counted(library, function))
            counted = self._counted[self._numbers[key]]
            plans = [] if function.in_vdso else maker.plans(library, function)
            if is_new and not (plans and all(plans)):
                self._note_unseen(library, function)
            counted.probes = [
                probe
                for plan in filter(None, plans)
                for probe in maker.probes(library, function, self._numbers[key], plan, entered)
            ]
            probes += [] if counted.is_lifted else counted.probes
        return probes

    def _note_unseen(self, library: Library, function: Function) -> None:
        name = "/".join(self._choice.label(library, function))
        if function.in_vdso:
            cause = "imported functions run in the vDSO, where no probe can sit, and aren't counted"
            self.trace.gaps.add(cause, "--sample sees their time.", name=name, incomplete=False)
        else:
            cause = "functions have no instruction that can be probed, and aren't counted"
            self.trace.gaps.add(cause, "--sample sees their time.", name=name)

    def _load_callback_returns(self, module: Module, is_loader: bool) -> None:
        table = self.trace.program["callback_returns"]
        addresses = module.plans.callback_returns(is_loader)
        keys = np.zeros(len(addresses), table.key)
        keys["library"], keys["address"] = module.number, addresses
        try:
            table.put_many(keys, np.ones(len(keys), np.uint8))
        except OSError:
            cause = "calls that callbacks end with may be missed, as a table is full"
            self.trace.gaps.add(cause, "Trace fewer libraries.", name=module.name)
