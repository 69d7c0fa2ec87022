"""Samples CPU time, and charges it to the library function that the program called."""

import functools
from collections import Counter
from pathlib import Path

from bpfsee.analysis.calls.choice import SYSTEM_LIBRARIES, Choice, Library
from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.analysis.owners import Owner, Owners
from bpfsee.binaries.modules import Module
from bpfsee.engines.probes.collector import Collector, Insight, Trace
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.tally import Tally
from bpfsee.processes.target import Target
from bpfsee.results.calls import CallsResult, FunctionRow
from bpfsee.results.common import CallSite, Stack
from bpfsee.results.gaps import Gaps
from bpfsee.sources import is_shim

PERIOD_NS = 1_003_000  # just off a millisecond, so as not to keep step with timers
_SAMPLE_COST_NS = 6000
_TOLERABLE_UNKNOWN = 0.05
_RATE_LIMIT = Path("/proc/sys/kernel/perf_event_max_sample_rate")

_Label = tuple[str, tuple[str, ...]]  # a library, and a function's names


class SampleCollector(Collector[CallsResult]):
    source = "sample.c"
    libraries = SYSTEM_LIBRARIES
    insight = Insight.STACKS
    hooks = ()

    def __init__(self, options: CallsOptions, target: Target) -> None:
        self._options = options
        self._choice = Choice(options)
        self._owners = Owners(options.by_process or target.is_open, target.is_open)
        self._charge = functools.cache(self._find_entry)
        self._samples_seen = 0
        self._modules: dict[Module, None] = {}

    def defines(self) -> dict[str, int]:
        return {"MAX_ROWS": self._options.max_rows, "MAX_STACKS": self._options.max_rows}

    def start(self, trace: Trace) -> None:
        super().start(trace)
        self._samples = Tally(trace.program["samples"], trace.images, self._owners)
        trace.program.attach_cpu_clock("on_sample", PERIOD_NS)
        if int(_RATE_LIMIT.read_text()) * PERIOD_NS < 2 * 10**9:  # it is applied to each clock tick
            trace.gaps.add("the kernel may have held samples back", f"Raise {_RATE_LIMIT}.")

    def notice(self, image: Image) -> None:
        # Later: until this returns, the image's samples can't be placed.
        self._modules.update(dict.fromkeys(image.modules))

    def retire(self, images: list[Image]) -> None:
        self._samples.retire(images)

    def overhead_ns(self) -> int:
        return self._samples_seen * _SAMPLE_COST_NS

    def result(self) -> CallsResult:
        stacks = self.trace.stacks
        assert stacks
        self._choice.take_in(list(self._modules), self.trace.gaps)
        samples = [(owner, key, each["count"]) for owner, (key,), each in self._samples.rows()]
        charged = [(owner, n, *found) for owner, key, n in samples if (found := self._charge(key))]
        stacks.prepare(frame for *_, (frames, _) in charged for frame in frames)
        callers: dict[tuple[Owner, _Label], Counter[tuple[Stack, bool]]] = {}
        for owner, count, label, (frames, is_whole) in charged:
            callers.setdefault((owner, label), Counter())[stacks.name(frames, is_whole)] += count
        rows = [
            FunctionRow(
                names=list(names),
                library=library,
                calls=None,
                sampled_ns=counts.total() * PERIOD_NS,
                callers=[
                    CallSite(stack, None, count * PERIOD_NS, is_cut)
                    for (stack, is_cut), count in counts.most_common()
                ],
                **owner._asdict(),
            )
            for (owner, (library, names)), counts in callers.items()
        ]
        rows.sort(key=lambda row: (-(row.sampled_ns or 0), row.names))
        total = self._samples_seen = sum(count for *_, count in samples)
        result = CallsResult(functions=rows, sampled_ns=total * PERIOD_NS)
        gaps = Gaps()
        if unknown := sum(count for _, key, count in samples if not stacks.raw(key)[0]):
            gaps.add(
                f"samples, of {total:,}, were in code that belongs to no known file",
                "That is a JIT's, or a program's in its first milliseconds.",
                count=unknown,
                incomplete=unknown > _TOLERABLE_UNKNOWN * total,
            )
        self._choice.add_gaps(gaps)
        gaps.add_to(result)
        return result

    def _find_entry(self, key: int) -> tuple[_Label, tuple[list[int], bool]] | None:
        """The function through which a sample's stack last entered a library, and its callers."""
        stacks = self.trace.stacks
        assert stacks
        frames, is_whole = stacks.raw(key)
        entry: tuple[Library, int] | None = None
        caller: tuple[Module, int] | None = None
        in_vdso, depth = False, 0
        for module, address in filter(None, map(stacks.locate, frames)):
            library = self._choice.libraries.get(module)
            if library and library.extent.holds(address):
                entry = library, address
            elif not (module.is_loader or module.is_vdso or is_shim(module.elf.path)):
                caller = module, address
                break
            in_vdso |= module.is_vdso
            depth += 1
        # The call names the function that the program asked for, wherever that jumped on to.
        called = (
            caller[0].plans.name_called_at(caller[1]) if caller and (entry or in_vdso) else None
        )
        label = self._label_of_name(called, entry[0] if entry else None) if called else None
        if label is None and entry:
            label = self._label_at(*entry, frames[depth - 1])
        if not label or not label[1]:
            return None
        if self._options.callers:
            return label, (frames[depth:], is_whole)
        return label, (frames[depth : depth + 1], caller is not None)

    def _label_of_name(self, name: str, likeliest: Library | None) -> _Label | None:
        for library in filter(None, (likeliest, *self._choice.libraries.values())):
            if name in library.module.function_names:
                return self._label(library, [name])
        return None

    def _label_at(self, library: Library, address: int, frame: int) -> _Label:
        start, *jumpers = library.module.plans.entries_to(address)
        others = filter(None, map(library.by_address.get, jumpers))
        own = library.by_address.get(start)
        if found := [own] if own else [f for f in others if self._choice.is_used(library, f)]:
            names = {name for function in found for name in self._choice.label(library, function)}
            return self._label(library, sorted(names))
        assert self.trace.stacks
        name = self.trace.stacks.frames_at(frame)[-1].function
        return self._label(library, [name or f"{start:#x}"])

    def _label(self, library: Library, names: list[str]) -> _Label:
        """With no names if the function wasn't asked for."""
        is_wanted = any(self._choice.admits(library, name) for name in names)
        return library.module.name, tuple(names) if is_wanted else ()
