"""Samples the stacks of running threads, for --sample."""

from bpfsee.analysis.calls.choice import Choice
from bpfsee.analysis.calls.entries import Entries, StackSamples
from bpfsee.analysis.calls.filters import SYSTEM_LIBRARIES
from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.analysis.owners import Owners
from bpfsee.binaries.modules import Module
from bpfsee.engines.probes.calls import clock
from bpfsee.engines.probes.collector import Collector, Insight, Trace
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.tally import Tally
from bpfsee.processes.target import Target
from bpfsee.results.calls import CallsResult


class SampleCollector(Collector[CallsResult]):
    source = "sample.c"
    libraries = SYSTEM_LIBRARIES
    insight = Insight.STACKS
    hooks = ()

    def __init__(self, options: CallsOptions, target: Target) -> None:
        self._options = options
        self._choice = Choice(options)
        self._owners = Owners(options.by_process, target.is_open, by_name=target.is_open)
        self._samples_seen = 0
        self._modules: dict[Module, None] = {}

    def defines(self) -> dict[str, int]:
        return {"MAX_ROWS": self._options.max_rows, "MAX_STACKS": self._options.max_stacks}

    def start(self, trace: Trace) -> None:
        super().start(trace)
        assert trace.stacks
        self._stacks = trace.stacks
        self._entries = Entries(self._choice, trace.stacks.namer, self._options.callers)
        self._samples = Tally(trace.program["samples"], trace.images, self._owners)
        clock.sample_cpus(trace)

    def notice(self, image: Image) -> None:
        # They are examined later, because samples can't be placed until this returns.
        self._modules.update(dict.fromkeys(image.modules))

    def retire(self, images: list[Image]) -> None:
        self._samples.retire(images)

    def overhead_ns(self) -> int:
        return self._samples_seen * clock.SAMPLE_COST_NS

    def result(self) -> CallsResult:
        self._choice.take_in(list(self._modules), self.trace.gaps)
        rows = list(self._samples.rows())
        stacks = self._stacks.walked(key for _, (key,), _ in rows)
        sampled = [StackSamples(owner, stacks[key], each["count"]) for owner, (key,), each in rows]
        self._samples_seen = sum(each.samples for each in sampled)
        return self._entries.result(sampled, clock.PERIOD_NS)
