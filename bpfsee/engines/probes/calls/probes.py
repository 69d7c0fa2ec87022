"""The probes for one library function, in the roles of bpf/calls.c."""

import enum
from typing import NamedTuple

from bpfsee.analysis.calls.choice import Library, plain_name
from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.arch.x86_64.code.site import NO_RESULT, Site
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


class Volume(NamedTuple):
    """A call's bytes are an argument, its result, or the two multiplied."""

    argument: int = 0
    result: bool = False


_VOLUMES = {
    name: volume
    for names, volume in (
        ("memcpy memmove mempcpy memset memcmp memcmpeq memchr memrchr bcopy bcmp", Volume(3)),
        ("memccpy", Volume(4)),
        ("bzero explicit_bzero memmem", Volume(2)),
        ("read pread readv preadv preadv2 preadv64v2 recv recvfrom recvmsg", Volume(result=True)),
        ("write pwrite writev pwritev pwritev2 pwritev64v2", Volume(result=True)),
        ("send sendto sendmsg sendfile splice copy_file_range", Volume(result=True)),
        ("fread fread_unlocked fwrite fwrite_unlocked", Volume(2, result=True)),
        ("__fread_chk __fread_unlocked_chk", Volume(3, result=True)),
    )
    for name in names.split()
}


def volume_of(library: Library, function: Function) -> Volume | None:
    names = function.names if library.module.has_c_library else []
    found = (_VOLUMES.get(name) or _VOLUMES.get(plain_name(name)) for name in names)
    return next(filter(None, found), None)


def without_repeats(probes: list[Probe]) -> list[Probe]:
    """An exit that sees the result does for one that doesn't, and one hit is charged once."""
    covered = {
        probe._replace(site=probe.site._replace(result=NO_RESULT))
        for probe in probes
        if probe.site.result != NO_RESULT
    }
    return [probe for probe in probes if probe not in covered]


class ProbeMaker:
    def __init__(self, options: CallsOptions, costs: Costs) -> None:
        self._options, self._costs = options, costs

    def plans(self, library: Library, function: Function) -> list[Plan | None]:
        needs = self._needs(library, function)
        return [library.module.plans.plan(Request(at, *needs)) for at in function.addresses]

    def wrapper_plans(
        self, shim: Module, library: Library, function: Function
    ) -> list[Plan | None]:
        addresses = [address for name in function.names for address in shim.addresses_of(name)]
        needs = self._needs(library, function)
        return [shim.plans.plan(Request(address, *needs)) for address in addresses]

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
        volume = volume_of(library, function) or Volume()
        place = (library.module.number, plan.entry.address, *library.extent[:2])
        # One that ends in a jump, as a wrapper does, leaves by another function's exits.
        is_timed = bool(plan.all_exits) or not plan.sees_every_exit or kind == SiteKind.WRAPPER
        has_strays = bool(library.extent.strays)
        is_pure = plan.is_self_contained and library.is_system
        traits = (is_timed, function.in_tables, *volume, has_strays, is_pure)
        jumps = [
            jump.site
            for jump in plan.jumps
            if kind == SiteKind.WRAPPER or library.extent.holds(jump.site.address)
            if (not jump.is_tail_call if self._options.internal else entered & set(jump.origins))
        ]
        return [
            self._probe(plan.entry, kind, number, place, traits),
            *(self._probe(site, SiteKind.JUMP, number) for site in jumps),
            *(self._probe(site, SiteKind.EXIT) for site in plan.exits),
        ]

    def _needs(self, library: Library, function: Function) -> tuple[int, bool, bool]:
        """A request's arguments, result and exits."""
        volume = volume_of(library, function) or Volume()
        is_timed = not self._options.count_only
        return volume.argument, volume.result and is_timed, is_timed

    def _probe(
        self,
        site: Site,
        kind: SiteKind,
        number: int = 0,
        place: tuple[int, ...] = (0, 0, 0, 0),
        traits: tuple[int, ...] = (),
    ) -> Probe:
        cost_ns = self._costs.of(site) + HANDLER_NS
        return Probe(site, cost_ns, (kind, number, *place, cost_ns, *traits))
