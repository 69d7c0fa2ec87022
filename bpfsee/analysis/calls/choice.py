"""Which libraries and functions a run of `bpfsee calls` is about."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate

from bpfsee.analysis.calls.options import GROUPS, CallsOptions
from bpfsee.binaries.elf import ElfError, open_elf
from bpfsee.binaries.modules import Module
from bpfsee.binaries.probe_plans import Extent, Function
from bpfsee.errors import UsageError
from bpfsee.processes.copies import system_library
from bpfsee.results.gaps import Gaps
from bpfsee.sources import is_shim

SYSTEM_LIBRARIES = ("libc.so.6", "libm.so.6")

_SPLIT_OFF = ("libpthread.so.0", "libdl.so.2", "librt.so.1")  # empty since glibc 2.34
_FORWARDED = {"fork", "system", "longjmp", "siglongjmp"}  # by libpthread to libc, which counts them
_DECORATION = re.compile(r"^__(?:isoc\d\d_|xpg_)?|(?:64)?(?:_chk|_2)?$")


@dataclass(frozen=True)
class Library:
    """A shared library, or the part of a static program that came from one."""

    module: Module
    functions: list[Function]
    extent: Extent

    @property
    def is_system(self) -> bool:
        return _is_system(self.module)

    @functools.cached_property
    def by_address(self) -> dict[int, Function]:
        return {address: each for each in self.functions for address in each.addresses}

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name for each in self.functions for name in each.names)


def plain_name(name: str) -> str:
    """As the source spells it, before fortification and large-file support."""
    return _DECORATION.sub("", name)


class Choice:
    def __init__(self, options: CallsOptions) -> None:
        for path in options.libraries:
            if "/" in path and not os.path.isfile(path):
                raise UsageError(
                    f"--lib {path}: no such file. Give a path, or a name such as blas."
                )
        self._options = options
        self._named = _matcher(options.functions)
        self._excluded = _matcher(options.exclude)
        self._grouped = _matcher([glob for name in options.groups for glob in GROUPS[name].split()])
        self._unmatched_libraries = set(options.libraries)
        self._names_seen: set[str] = set()
        self._unread_interposers: list[Module] = []
        self._interposed: set[str] = set()
        self.imported: set[str] = set()
        self.callable: set[str] = set()  # those, and the names that dlsym may be asked for
        self.libraries: dict[Module, Library | None] = {}

    def take_in(self, modules: Sequence[Module], gaps: Gaps) -> list[Module]:
        """Gives those that are new."""
        fresh = [module for module in modules if module not in self.libraries]
        for module in fresh:
            self.libraries[module] = self._library_in(module, gaps)
            if not module.is_loader and not is_shim(module.elf.path):
                self.imported |= module.elf.imports
                self.callable |= module.elf.imports
            if not self.libraries[module] and "dlsym" in module.elf.imports:
                self._unread_interposers.append(module)
        return fresh

    def look_up(self, name: str) -> set[str]:
        """Takes in a name that dlsym was asked for. Each round of new probes is slow, so it takes
        in the names that are likely to follow too, and gives those."""
        known = set().union(*(library.names for library in filter(None, self.libraries.values())))
        while name in known and self._unread_interposers:  # they ask for what they export
            exports = self._unread_interposers.pop().elf.exports
            self._interposed |= known.intersection(each.name for each in exports)
        if name in self._interposed:
            self.callable |= self._interposed
            return self._interposed
        self.imported.add(name)
        self.callable.add(name)
        return set()

    def _library_in(self, module: Module, gaps: Gaps) -> Library | None:
        asked = {each for each in self._options.libraries if _is_library(each, module)}
        self._unmatched_libraries -= asked
        if module.is_static_program:
            library = _linked_library(module, gaps)
        elif asked or _is_system(module):
            code = module.elf.code_sections or [(0, 0)]
            extent = Extent(code[0][0], max(map(sum, code)))
            forwarded = _FORWARDED if module.name in _SPLIT_OFF else set()
            functions = [f for f in module.plans.functions if forwarded.isdisjoint(f.names)]
            library = Library(module, functions, extent)
        else:
            return None
        if library and self._options.functions:
            self._names_seen |= library.names
        return library

    def is_used(self, library: Library, function: Function) -> bool:
        return library.module.is_static_program or not self.callable.isdisjoint(function.names)

    def wants(self, library: Library, function: Function) -> bool:
        options = self._options
        is_used = self.is_used(library, function)
        if not is_used and not (options.functions and any(map(self._named, function.names))):
            return False
        names = {*self.label(library, function), *filter(self._named, function.names)}
        return any(self.admits(library, name) for name in names)

    def admits(self, library: Library, name: str) -> bool:
        options, plain = self._options, plain_name(name)
        is_math = "math" in options.groups and _is_libm(library.module)
        takes_all = is_math or not (options.functions or options.groups)
        is_chosen = takes_all or self._named(name) or self._named(plain) or self._grouped(plain)
        return is_chosen and not (self._excluded(name) or self._excluded(plain))

    def label(self, library: Library, function: Function) -> list[str]:
        """The names by which the target can have called it."""
        names = function.names
        imported = [] if library.module.is_static_program else sorted(self.imported & set(names))
        known = imported or list(filter(self._named, names)) or names
        return imported or [name for name in known if not name.startswith("_")] or known

    def add_gaps(self, gaps: Gaps) -> None:
        for name in sorted(self._unmatched_libraries):
            advice = "`ldd PROGRAM` lists a program's libraries."
            gaps.add(
                "no traced process loaded a library of --lib", advice, name=name, incomplete=False
            )
        for glob in self._options.functions:
            if not any(map(_matcher([glob]), self._names_seen)):
                advice = "Check its spelling, or add its library with --lib."
                gaps.add("no function matches -e", advice, name=glob, incomplete=False)


def _is_system(module: Module) -> bool:
    is_split_off = module.name in _SPLIT_OFF and any(
        not each.name.endswith("_version_placeholder") for each in module.elf.exports
    )
    return module.has_c_library or _is_libm(module) or is_split_off


def _is_libm(module: Module) -> bool:
    return module.name.startswith("libm.so")


def _matcher(globs: Sequence[str]) -> Callable[[str], bool]:
    pattern = re.compile("|".join(map(translate, globs)) or "(?!)")
    return functools.cache(lambda name: bool(pattern.match(name)))


def _is_library(wanted: str, module: Module) -> bool:
    if "/" in wanted:
        return os.path.realpath(wanted) == module.elf.path
    stem = wanted.removeprefix("-l").removeprefix("lib")
    globs = (wanted, f"lib{stem}", f"lib{stem}[-.]*", f"{wanted}[-.]*")
    return any(fnmatchcase(name, glob) for name in (module.name, module.elf.name) for glob in globs)


def _linked_library(module: Module, gaps: Gaps) -> Library | None:
    if not module.elf.symbols:
        advice = "Trace a build that isn't stripped."
        gaps.add("static programs without symbols can't be probed", advice, name=module.elf.path)
    elif not module.has_c_library:
        advice = "`bpfsee syscalls` sees what they ask of the kernel."
        gaps.add("programs use no C library", advice, name=module.elf.path, incomplete=False)
    else:
        return Library(module, *module.plans.linked_library(_system_names()))
    return None


@functools.cache
def _system_names() -> frozenset[str]:
    try:
        libraries = [open_elf(system_library(name)) for name in SYSTEM_LIBRARIES]
    except ElfError:
        return frozenset()
    return frozenset(symbol.name for library in libraries for symbol in library.exports)
