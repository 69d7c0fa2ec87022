"""Where in a file to hold a thread, for each kind of hook."""

import functools
from collections.abc import Iterable

from bpfsee.binaries.elf import Elf
from bpfsee.binaries.modules import Module
from bpfsee.binaries.probe_plans import Request
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.following.linker import HookSite, Linker
from bpfsee.engines.probes.kernel.shared import Hook

_R_STATE_OFFSET = 24  # in `struct r_debug`
# From each group, the first function that a C library has.
_FUNCTIONS = {
    Hook.FORK: (("_Fork", "fork"), ("vfork",), ("posix_spawn",), ("posix_spawnp",)),
    Hook.EXIT: (("_Exit", "_exit"),),
    Hook.SYMBOL: (("dlsym",), ("dlvsym",)),
}
_ARGUMENTS = {Hook.SYMBOL: 2}  # how many bpf/hold.h reads


class Hooks:
    def __init__(self, linker: Linker, kinds: Iterable[Hook]) -> None:
        self._linker, self._sites = linker, functools.cache(_hook_sites)
        self.kinds = set(kinds)

    def place(self, module: Module, image: Image) -> bool:
        """True if any is new."""
        sites = [site for kind in self.kinds for site in self._sites(module, kind)]
        return self._linker.hook(module, image, sites)

    def place_start(self, module: Module, image: Image, tid: int) -> None:
        """For a file that the thread `tid` is about to run."""
        sites = [] if module.is_private_copy else self._sites(module, Hook.START)
        if tid == image.pid:
            self._linker.hook(module, image, sites)
        else:
            self._linker.hook_thread(module, image, tid, sites)


def _hook_sites(module: Module, hook: Hook) -> list[HookSite]:
    if hook == Hook.START:
        is_first = module.is_loader or module.is_static_program
        return [(module.elf.entry, hook)] if is_first else []
    if hook == Hook.LOADER:
        return _loader_sites(module) if module.is_loader or module.is_static_program else []
    if not module.has_c_library and not module.name.startswith("libdl."):
        return []
    if hook == Hook.CATCH_UP:
        return _catch_up_sites(module)
    functions = {
        address
        for group in _FUNCTIONS[hook]
        for address in next(filter(None, map(module.addresses_of, group)), ())
    }
    arguments = _ARGUMENTS.get(hook, 0)
    requests = (Request(address, arguments, exits=False, is_rare=True) for address in functions)
    return [(plan.entry.address, hook) for plan in map(module.plans.plan, requests) if plan]


def _catch_up_sites(module: Module) -> list[HookSite]:
    """Where functions return. The cookie says whether a result of 0 holds, or a positive one, and
    in which register that is."""
    return [
        (site.address, Hook.CATCH_UP | is_positive << 8 | site.result << 9)
        for name, is_positive in (("_Fork", 0), ("waitid", 0), ("wait4", 1), ("waitpid", 1))
        for address in module.addresses_of(name)
        if (plan := module.plans.plan(Request(address, result=True, is_rare=True)))
        for site in plan.all_exits
    ]


def _loader_sites(module: Module) -> list[HookSite]:
    """The loader calls an empty function for debuggers' sake. Its own first instruction is theirs:
    a probe there would swallow their breakpoint."""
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
