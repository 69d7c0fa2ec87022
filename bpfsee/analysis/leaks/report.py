"""Puts names to unfreed blocks and allocation sites, and sums them up."""

import heapq
import operator
from collections.abc import Iterable, Sequence

from bpfsee.analysis.leaks.history import Growth
from bpfsee.analysis.leaks.ownership import Ownership
from bpfsee.analysis.leaks.records import Counts, StackTable, Volume
from bpfsee.analysis.leaks.stacks import NamedStacks
from bpfsee.analysis.leaks.suppressions import Suppressions
from bpfsee.analysis.leaks.verdicts import Unfreed
from bpfsee.results.common import Frame
from bpfsee.results.leaks import AllocationSite, GrowingSite, LeakSite, LeaksResult, Totals

_BUSIEST = 100  # by allocations, and as many by bytes


class Report:
    def __init__(
        self,
        stacks: StackTable,
        allocators: Sequence[Frame],
        ownership: Ownership,
        rules: Suppressions,
    ) -> None:
        self._table, self._allocators = stacks, allocators
        self._ownership, self._rules = ownership, rules

    def make(
        self, unfreed: Sequence[Unfreed], counts: Counts, growing: Sequence[Growth]
    ) -> LeaksResult:
        volumes = counts.volumes
        busiest = dict.fromkeys(
            volume
            for field in ("allocations", "bytes")
            for volume in heapq.nlargest(_BUSIEST, volumes, operator.attrgetter(field))
        )
        keys = {each.origin.stack for rows in (unfreed, busiest, growing) for each in rows}
        self._named = NamedStacks(self._table, self._allocators, keys).of
        sites = list(map(self._leak_site, unfreed))
        suspects = [
            (site, each.real_exe or each.exe)
            for site, each in zip(sites, unfreed, strict=True)
            if site.state in ("lost", "indirect", "possible")
        ]
        if suspects and self._ownership.has_own_code():
            for site, exe in suspects:
                site.distribution = self._ownership.excuses_leak(exe, site.stack)
        sites.sort(key=lambda site: (-site.bytes, -site.blocks, site.pid))
        hits = self._rules.apply(sites)
        functions = {volume.origin.function for volume in volumes}
        return LeaksResult(
            allocations=sum(volume.allocations for volume in volumes) + counts.rowless_allocations,
            frees=counts.frees,
            allocated_bytes=sum(volume.bytes for volume in volumes) + counts.rowless_bytes,
            peak_bytes=counts.peak_bytes,
            allocators=sorted({self._allocators[each].module or "" for each in functions}),
            totals=_totals_of(sites),
            sites=sites,
            busiest=list(map(self._allocation_site, busiest)),
            growing=self._growing_sites(growing),
            suppressions=hits,
        )

    def _leak_site(self, unfreed: Unfreed) -> LeakSite:
        stack, is_cut = self._named(unfreed.origin)
        return LeakSite(
            pid=unfreed.pid,
            exe=unfreed.exe,
            state=unfreed.state,
            blocks=unfreed.blocks,
            bytes=unfreed.bytes,
            stack=stack,
            cut=is_cut,
            sizes=unfreed.sizes,
        )

    def _allocation_site(self, volume: Volume) -> AllocationSite:
        stack, is_cut = self._named(volume.origin)
        exe, _, allocations, size, _ = volume
        return AllocationSite(exe=exe, allocations=allocations, bytes=size, stack=stack, cut=is_cut)

    def _growing_sites(self, growing: Iterable[Growth]) -> list[GrowingSite]:
        return [
            GrowingSite(
                pid=growth.process.pid,
                exe=growth.process.exe,
                bytes=growth.bytes,
                bytes_per_second=growth.bytes_per_second,
                steadiness=round(growth.steadiness, 2),
                stack=self._named(growth.origin).frames,
                cut=self._named(growth.origin).is_cut,
            )
            for growth in sorted(growing, key=lambda growth: -growth.bytes_per_second)
        ]


def _totals_of(sites: Iterable[LeakSite]) -> Totals:
    totals = Totals()
    for site in sites:
        for amount in (totals.unfreed, getattr(totals, site.state)):
            amount.blocks += site.blocks
            amount.bytes += site.bytes
    return totals
