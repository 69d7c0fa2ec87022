"""The probes for one library function, in the roles of bpf/calls.c."""

import enum

from bpfsee.analysis.calls.choice import Library
from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.analysis.calls.volumes import Volume, volume_of
from bpfsee.arch import sites
from bpfsee.binaries.modules import Module
from bpfsee.binaries.probe_plans import Function, Plan, Request
from bpfsee.engines.probes.following.linker import Probe
from bpfsee.engines.probes.kernel.costs import Costs

HANDLER_NS = 90  # what bpf/calls.c adds to a bare hit


class SiteKind(enum.IntEnum):
    ENTRY = 0
    JUMP = 1
    EXIT = 2
    WRAPPER = 3  # an entry, in the fault shim


class Timing(enum.IntEnum):
    NONE = 0  # it never returns
    BY_EXITS = 1
    BY_SAMPLES = 2


# These make system calls or take locks, but hardly ever wait. Most end in a jump to malloc, free or
# memcpy, so their exit probes would be stepped in every call of those.
_SELDOM_WAIT = {
    *("malloc", "calloc", "realloc", "reallocarray", "free", "__sched_cpualloc", "__sched_cpufree"),
    *("memalign", "aligned_alloc", "posix_memalign", "valloc", "pvalloc"),
    *("strdup", "strndup", "wcsdup", "memccpy", "wcsncpy", "wcpncpy"),
    *("__wcsncpy_chk", "__wcpncpy_chk", "freelocale", "freeifaddrs", "if_freenameindex"),
}


def volume_in(library: Library, function: Function) -> Volume | None:
    return volume_of(function.names) if library.module.has_c_library else None


def without_repeats(probes: list[Probe]) -> list[Probe]:
    """An exit that sees the result does for one that doesn't, and one hit is charged once."""
    covered = {
        probe._replace(site=probe.site._replace(result=sites.NO_RESULT))
        for probe in probes
        if probe.site.result != sites.NO_RESULT
    }
    return [probe for probe in probes if probe not in covered]


class ProbeMaker:
    def __init__(self, options: CallsOptions, costs: Costs) -> None:
        self._options, self._costs = options, costs

    def is_sampled(self, library: Library, function: Function) -> bool:
        """Whether samples alone time it, which spares its exit probes. It must never block."""
        options = self._options
        if options.count_only or options.histogram or not library.is_system:
            return False
        if library.is_libm or not _SELDOM_WAIT.isdisjoint(function.names):
            return True
        requests = (self._request(library, function, at, False) for at in function.addresses)
        plans = map(library.module.plans.plan, requests)
        return all(plan and plan.is_self_contained for plan in plans)

    def plans(self, library: Library, function: Function) -> list[Plan | None]:
        return self._plans(library.module, function.addresses, library, function)

    def wrapper_plans(
        self, shim: Module, library: Library, function: Function
    ) -> list[Plan | None]:
        addresses = [address for name in function.names for address in shim.addresses_of(name)]
        return self._plans(shim, addresses, library, function)

    def probes(
        self,
        library: Library,
        function: Function,
        number: int,
        plan: Plan,
        entered: set[int],
        kind: SiteKind = SiteKind.ENTRY,
    ) -> list[Probe]:
        """`entered` holds the addresses at which calls from outside can enter the library."""
        volume = volume_in(library, function) or Volume()
        place = (library.module.number, plan.entry.address, *library.extent[:2])
        # One that ends in a jump, as a wrapper does, leaves by another function's exits.
        returns = bool(plan.all_exits) or not plan.sees_every_exit or kind == SiteKind.WRAPPER
        timing = Timing.BY_EXITS if returns else Timing.NONE
        if self.is_sampled(library, function):
            timing = Timing.BY_SAMPLES
        traits = (timing, function.in_tables, *volume, bool(library.extent.strays))
        jumps = [
            jump.site
            for jump in plan.jumps
            if kind == SiteKind.WRAPPER or library.extent.holds(jump.site.address)
            if (not jump.is_tail_call if self._options.internal else entered & set(jump.origins))
        ]
        return [
            self._probe(plan.entry, kind, number, (*place, *traits)),
            *(self._probe(site, SiteKind.JUMP, number) for site in jumps),
            *(self._probe(site, SiteKind.EXIT) for site in plan.exits),
        ]

    def _plans(
        self, module: Module, addresses: list[int], library: Library, function: Function
    ) -> list[Plan | None]:
        exits = not (self._options.count_only or self.is_sampled(library, function))
        return [module.plans.plan(self._request(library, function, at, exits)) for at in addresses]

    def _request(self, library: Library, function: Function, address: int, exits: bool) -> Request:
        volume = volume_in(library, function) or Volume()
        result = volume.result and exits
        return Request(address, volume.argument, result, exits, walks=self._options.callers)

    def _probe(
        self, site: sites.Site, kind: SiteKind, number: int = 0, of_entry: tuple[int, ...] = ()
    ) -> Probe:
        cost_ns = self._costs.of(site) + HANDLER_NS
        ways_on = (site.to_next, site.to_target, site.is_return)
        return Probe(site, cost_ns, (kind, number, cost_ns, *ways_on, *of_entry))
