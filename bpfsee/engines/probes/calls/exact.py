"""Counts and times every call, with uprobes."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from bpfsee.analysis.calls.choice import SYSTEM_LIBRARIES, Choice, Library
from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.analysis.calls.rows import Counts
from bpfsee.analysis.owners import Owner, Owners
from bpfsee.binaries.modules import Module
from bpfsee.binaries.probe_plans import Function
from bpfsee.engines.probes.calls.origins import SHIM, Origins
from bpfsee.engines.probes.calls.probes import (
    ProbeMaker,
    SiteKind,
    volume_of,
    without_repeats,
)
from bpfsee.engines.probes.collector import Collector, Insight, Trace
from bpfsee.engines.probes.following.images import Image, News
from bpfsee.engines.probes.following.linker import Probe
from bpfsee.engines.probes.kernel.btf import kernel_offsets
from bpfsee.engines.probes.kernel.shared import Hook, macros
from bpfsee.engines.probes.tally import Tally
from bpfsee.processes.target import Target
from bpfsee.results.calls import CallsResult, FunctionRow
from bpfsee.results.gaps import Gaps
from bpfsee.sources import is_shim

_DEFAULT_OVERHEAD_PERCENT = 10
_DEAR_NS, _DEAR_SHARE = 500_000_000, 0.1


@dataclass(eq=False)
class _Counted:
    """A function that has probes. Its place in the collector's list is its number."""

    library: Library
    function: Function
    probes: list[Probe] = field(default_factory=list)
    is_planned: bool = False
    is_lifted: bool = False


class CallsCollector(Collector[CallsResult]):
    source = "calls.c"
    has_probes = True
    libraries = SYSTEM_LIBRARIES
    hooks = (Hook.LOADER, Hook.SYMBOL)

    def __init__(self, options: CallsOptions, target: Target) -> None:
        self._options = options
        self._choice = Choice(options)
        preloads = target.launch.env.get("LD_PRELOAD", "") if target.launch else ""
        self._has_faults = is_shim(preloads.partition(":")[0])
        self._shim: Module | None = None
        self._wrapped: list[tuple[Library, Function]] = []
        needs_addresses = options.callers or self._has_faults
        self.insight = Insight.ADDRESSES if needs_addresses else Insight.MODULES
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
            "SHIM": SHIM,
            "FAULTS": self._has_faults,
            "RUN_DELAY_OFFSET": _run_delay_offset(),
            "MAX_ROWS": options.max_rows,
            "MAX_STACKS": 1,
        }

    def start(self, trace: Trace) -> None:
        super().start(trace)
        self._origins = Origins(trace)
        self._totals = Tally(trace.program["totals"], trace.images, self._owners)
        self._bars = Tally(trace.program["bars"], trace.images, self._owners)

    def notice(self, image: Image) -> None:
        trace = self.trace
        for module in self._choice.take_in(image.modules, trace.gaps):
            self._origins.load(module, self._choice.libraries[module])
            if self._has_faults and not self._shim and is_shim(module.elf.path):
                self._shim = module
                module.is_private_copy = True  # each run has its own
                libraries = {each: self._choice.libraries[each] for each in image.modules}
                self._wrapped = self._origins.take_in_shim(module, libraries)

    def looked_up(self, name: str) -> Iterable[str]:
        return self._choice.look_up(name)

    def probes(self, module: Module) -> Sequence[Probe]:
        library = self._choice.libraries.get(module)
        if library is None and module is not self._shim:
            return ()
        names = self._choice.callable & library.names if library else self._choice.callable
        state = (len(names), self._lifts)
        if module not in self._probes or self._probes[module][0] != state:
            probes = self._plan(library) if library else self._plan_wrappers(module)
            self._probes[module] = state, without_repeats(probes)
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
        sites = {c: self._sites_of(c, c.probes) for c in self._counted if not c.is_lifted}
        for counted in sorted(sites, key=lambda each: -_cost_ns(spent_ns, sites[each])):
            if _cost_ns(spent_ns, set().union(*sites.values())) <= allowed_ns / 2:
                break
            del sites[counted]
            counted.is_lifted = True
            self._lifts += 1
            self.trace.gaps.add(
                f"probes were lifted to keep the overhead under {self.max_overhead:g}%",
                "Their counts are lower bounds. Try --sample, or --max-overhead 0.",
                name="/".join(self._choice.label(counted.library, counted.function)),
            )
        self.trace.linker.swap_probes(self.probes)
        return True

    def progress(self) -> str:
        return f"{sum(totals['calls'] for _, _, totals in self._totals.rows()):,} calls"

    def result(self) -> CallsResult:
        options = self._options
        gaps, rows = Gaps(), []
        for (owner, library, names), counts in self._gather().items():
            row = FunctionRow(names=list(names), library=library, calls=0, **owner._asdict())
            if counts.fill(row, is_timed=not options.count_only).calls:
                rows.append(row)
            counts.add_gaps(gaps, "/".join(names))
        rows.sort(key=lambda row: (-(row.total_ns or 0), -(row.calls or 0), row.names))
        result = CallsResult(functions=rows)
        self._choice.add_gaps(gaps)
        gaps.add_to(result)
        result.notes += self._dear_functions()
        return result

    def _dear_functions(self) -> list[str]:
        """A hint, where a few stepped probes have made much of the overhead."""
        spent_ns = self.trace.linker.spent_ns()
        dear = {}
        for counted in self._counted:
            stepped = [probe for probe in counted.probes if probe.site.stepped]
            cost_ns = _cost_ns(spent_ns, self._sites_of(counted, stepped))
            if cost_ns > max(_DEAR_NS, _DEAR_SHARE * spent_ns.sum()):
                dear[self._choice.label(counted.library, counted.function)[0]] = cost_ns
        hint = (
            f"The kernel had to single-step the probes of {', '.join(dear)}, which added about"
            f" {sum(dear.values()) / 1e9:.1f} s. `--exclude {','.join(dear)}` saves that."
        )
        return [hint] if dear else []

    def _sites_of(self, counted: _Counted, probes: Iterable[Probe]) -> set[int | None]:
        return {self.trace.linker.index_of(counted.library.module, probe) for probe in probes}

    def _gather(self) -> dict[tuple[Owner, str, tuple[str, ...]], Counts]:
        trace = self.trace
        alive = (
            image for image in trace.images if image.is_late and trace.images.is_reported(image)
        )
        late = self._late | set(map(self._owners.of, alive))
        drops_events = trace.drops_events
        options = self._options
        is_narrowed = options.functions or options.groups or options.exclude or self._lifts
        misses_jumpers = bool(options.count_only or is_narrowed) and not options.internal
        gathered: dict[tuple[Owner, str, tuple[str, ...]], Counts] = {}

        def counts_of(owner: Owner, number: int) -> Counts:
            counted = self._counted[number]
            names = tuple(self._choice.label(counted.library, counted.function))
            counts = gathered.setdefault((owner, counted.library.module.name, names), Counts())
            volume = volume_of(counted.library, counted.function)
            counts.has_bytes = bool(volume and not (volume.result and options.count_only))
            counts.may_have_own_jumps = counted.function.in_tables and misses_jumpers
            counts.is_lower_bound |= counted.is_lifted or owner in late or drops_events
            return counts

        totals = list(self._totals.rows())
        stacks = trace.stacks if options.callers else None
        if stacks:
            stacks.prepare(caller for _, (_, caller), _ in totals)
        for owner, (number, caller), counters in totals:
            counts = counts_of(owner, number)
            counts.totals.update(counters)
            if stacks and counters["calls"]:
                stack = stacks.frames_at(caller)
                counts.callers.setdefault(stack, Counter()).update(counters)
        for owner, (number, bar), counters in self._bars.rows():
            counts_of(owner, number).bars[bar] += counters["count"]
        return gathered

    def _number_of(self, library: Library, function: Function) -> int:
        key = (library.module, function.names[0])
        if key not in self._numbers:
            self._numbers[key] = len(self._counted)
            self._counted.append(_Counted(library, function))
        return self._numbers[key]

    def _maker(self) -> ProbeMaker:
        assert self.trace.costs
        return ProbeMaker(self._options, self.trace.costs)

    def _plan(self, library: Library) -> list[Probe]:
        maker = self._maker()
        used = (each for each in library.functions if self._choice.is_used(library, each))
        entered = {0, *(address for function in used for address in function.addresses)}
        probes = []
        for function in library.functions:
            if not self._choice.wants(library, function):
                continue
            number = self._number_of(library, function)
            counted = self._counted[number]
            plans = [] if function.in_vdso else maker.plans(library, function)
            if not counted.is_planned and not (plans and all(plans)):
                self._note_unseen(library, function)
            if function.is_taken:
                self._origins.load_handovers(library, function, number, entered)
            counted.is_planned = True
            counted.probes = [
                probe
                for plan in filter(None, plans)
                for probe in maker.probes(library, function, number, plan, entered)
            ]
            probes += [] if counted.is_lifted else counted.probes
        return probes

    def _plan_wrappers(self, shim: Module) -> list[Probe]:
        maker, probes = self._maker(), []
        for library, function in self._wrapped:
            if self._choice.wants(library, function):
                number = self._number_of(library, function)
                if not self._counted[number].is_lifted:
                    for plan in filter(None, maker.wrapper_plans(shim, library, function)):
                        entered = {0, *(at for jump in plan.jumps for at in jump.origins)}
                        kind = SiteKind.WRAPPER
                        probes += maker.probes(library, function, number, plan, entered, kind)
        return probes

    def _note_unseen(self, library: Library, function: Function) -> None:
        name = "/".join(self._choice.label(library, function))
        if function.in_vdso:
            cause = "imported functions run in the vDSO, where no probe can sit, and aren't counted"
            self.trace.gaps.add(cause, "--sample sees their time.", name=name, incomplete=False)
        else:
            cause = "functions have no instruction that can be probed, and aren't counted"
            self.trace.gaps.add(cause, "--sample sees their time.", name=name)


def _cost_ns(spent_ns: NDArray[Any], sites: set[int | None]) -> int:
    return int(spent_ns[[index for index in sites if index is not None]].sum())


def _run_delay_offset() -> int:
    """Of the time that a task has waited for a CPU; 0 where the kernel doesn't keep it."""
    if not os.path.exists("/proc/self/schedstat"):
        return 0
    return sum(kernel_offsets(("task_struct__sched_info", "sched_info__run_delay")).values())
