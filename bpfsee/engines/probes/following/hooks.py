"""Finds the hooks in a file: the places at which bpfsee must look at a process again."""

from collections.abc import Iterable

from bpfsee.binaries.elf import Elf
from bpfsee.binaries.modules import Module
from bpfsee.binaries.probe_plans import Request
from bpfsee.engines.probes.kernel.shared import Hook

HookSite = tuple[int, int]  # an address, and the cookie that bpf/hooks.h reads

_R_STATE_OFFSET = 24  # in `struct r_debug`
_FUNCTIONS = {Hook.SYMBOL: ("dlsym", "dlvsym"), Hook.DEBUGGER: ("ptrace",)}


def hook_sites(module: Module, kinds: Iterable[Hook]) -> list[HookSite]:
    return [site for kind in kinds for site in _sites(module, kind)]


def _sites(module: Module, hook: Hook) -> list[HookSite]:
    if hook == Hook.LOADER:
        return _loader_sites(module) if module.is_loader or module.is_static_program else []
    if not module.has_c_library and not module.name.startswith("libdl."):
        return []
    functions = {address for name in _FUNCTIONS[hook] for address in module.addresses_of(name)}
    requests = (Request(address, 2, exits=False, is_rare=True) for address in functions)
    return [(plan.entry.address, hook) for plan in map(module.plans.plan, requests) if plan]


def _loader_sites(module: Module) -> list[HookSite]:
    """The loader calls an empty function for debuggers' sake. We probe the calls to it, because a
    probe on the function itself would swallow their breakpoint."""
    state = _r_debug(module.elf)
    return [
        (address, Hook.LOADER | (state + _R_STATE_OFFSET - address if state else 0) << 8)
        for function in module.addresses_of("_dl_debug_state")
        for address in module.plans.calls_to(function) or _own_entry(module, function)
    ]


def _own_entry(module: Module, function: int) -> list[int]:
    plan = module.plans.plan(Request(function, exits=False))
    return [plan.entry.address] if plan else []


def _r_debug(elf: Elf) -> int:
    table = elf.dynamic_symbol_table
    defined = table.entries[table.entries["section"] != 0]
    named = zip(defined["name"].tolist(), defined["address"].tolist(), strict=True)
    return next((address for name, address in named if table.name(name) == "_r_debug"), 0)
