"""Puts names to unfreed blocks, and sums them up."""

from collections.abc import Iterable, Sequence

from bpfsee.collectors.leaks.verdicts import Unfreed
from bpfsee.heap.distribution import is_distribution_file
from bpfsee.results.common import Frame, Stack
from bpfsee.results.leaks import LeakSite, Totals
from bpfsee.tracing.stacks import Stacks

Origin = tuple[int, int]  # an allocator function's number, and a stack's key
Names = dict[Origin, tuple[Stack, bool]]


def name_origins(origins: Iterable[Origin], stacks: Stacks, allocators: Sequence[Frame]) -> Names:
    origins = set(origins)
    named = stacks.named({key for _, key in origins})
    return {
        (function, key): ((allocators[function], *named[key][0]), named[key][1])
        for function, key in origins
    }


def leak_sites(
    unfreed: Sequence[Unfreed], names: Names, own_files: Iterable[str]
) -> list[LeakSite]:
    """`own_files` are all that ran. Give none, and no site is put down to the distribution."""
    sites, suspects = [], []
    for each in unfreed:
        stack, is_cut = names[each.function, each.stack]
        site = LeakSite(
            pid=each.pid,
            exe=each.exe,
            state=each.state,
            blocks=each.blocks,
            bytes=each.bytes,
            stack=stack,
            cut=is_cut,
            sizes=each.sizes,
        )
        sites.append(site)
        if each.state in ("lost", "indirect", "possible"):
            suspects.append((site, each.real_exe or each.exe))
    if suspects and any_is_users(own_files):
        for site, exe in suspects:
            files = {frame.module_path or "" for frame in site.stack}
            site.distribution = is_distribution_file(exe) and all(map(is_distribution_file, files))
    return sorted(sites, key=lambda site: (-site.bytes, -site.blocks, site.pid))


def any_is_users(paths: Iterable[str]) -> bool:
    # Those outside /usr first, since only the others need the package lists.
    return not all(map(is_distribution_file, sorted(paths, key=lambda p: p.startswith("/usr/"))))


def totals_of(sites: Iterable[LeakSite]) -> Totals:
    totals = Totals()
    for site in sites:
        for amount in (totals.unfreed, getattr(totals, site.state)):
            amount.blocks += site.blocks
            amount.bytes += site.bytes
    return totals
