"""Fills the tables by which bpf/calls.c tells the target's calls from a library's and our own."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from bpfsee.analysis.calls.choice import Library
from bpfsee.binaries.modules import Module
from bpfsee.binaries.probe_plans import Function
from bpfsee.engines.probes.collector import Trace

SHIM = 0xFFFFFFFF  # in place of a module's number


class Origins:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def load(self, module: Module, library: Library | None) -> None:
        if library or module.is_loader:
            returns = module.plans.callback_returns(is_loader=not library)
            self._put("callback_returns", module, module.number, returns)
        if library and (strays := library.extent.strays):
            returns = [at for part in strays for at in module.plans.returns_between(*part)]
            self._put("stray_returns", module, module.number, returns)

    def load_handovers(
        self, library: Library, function: Function, number: int, entered: set[int]
    ) -> None:
        """`entered` holds the addresses at which calls from outside can enter the library."""
        returns = {
            returns_to: not entered.isdisjoint(sharers)
            for address in function.addresses
            for handover in library.module.plans.handovers(address)
            if library.extent.holds(handover.taker) and entered & set(handover.origins)
            for returns_to, sharers in handover.returns
        }
        self._put("own_returns", library.module, number, returns, list(returns.values()))

    def take_in_shim(
        self, shim: Module, modules: dict[Module, Library | None]
    ) -> list[tuple[Library, Function]]:
        """Gives the functions that are counted at its wrappers, since a faulted call ends there."""
        stacks, table = self._trace.stacks, self._trace.program["frame_modules"]
        assert stacks
        table.put(stacks.number_of(shim), SHIM)
        wrappers = {each.name for each in shim.elf.exports}
        for module, library in modules.items():
            if library:
                table.put(stacks.number_of(module), module.number)
            elif module is not shim and not module.is_vdso:
                # What a sanitizer or an allocator passes on is its call, as without faults.
                wrappers -= {each.name for each in module.elf.exports}
        return [
            (library, function)
            for library in filter(None, modules.values())
            for function in library.functions
            if not function.in_vdso and not wrappers.isdisjoint(function.names)
        ]

    def _put(
        self,
        name: str,
        module: Module,
        owner: int,
        addresses: Collection[int],
        values: ArrayLike = 1,
    ) -> None:
        table = self._trace.program[name]
        keys = np.zeros(len(addresses), table.key)
        keys["owner"], keys["address"] = owner, list(addresses)
        try:
            table.put_many(keys, np.full(len(keys), values, np.uint8))
        except OSError:
            cause = "calls that callbacks end with may be miscounted, as a table is full"
            self._trace.gaps.add(cause, "Trace fewer libraries.", name=module.name)
