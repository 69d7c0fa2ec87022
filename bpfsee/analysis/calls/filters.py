"""Applies -e, --group, --exclude and --lib to the names of functions and libraries."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase, translate

from bpfsee.analysis.calls.options import GROUPS, CallsOptions, plain_name
from bpfsee.errors import UsageError
from bpfsee.results.gaps import Gaps

SYSTEM_LIBRARIES = ("libc.so.6", "libm.so.6")
SPLIT_OFF = ("libpthread.so.0", "libdl.so.2", "librt.so.1")  # empty since glibc 2.34


class Filters:
    def __init__(self, options: CallsOptions) -> None:
        for path in options.libraries:
            if "/" in path and not os.path.isfile(path):
                raise UsageError(
                    f"--lib {path}: no such file. Give a path, or a name such as blas."
                )
        self._options = options
        self.is_named = _matcher(options.functions)
        self._excluded = _matcher(options.exclude)
        self._grouped = _matcher([glob for name in options.groups for glob in GROUPS[name].split()])
        self._unmatched_libraries = set(options.libraries)
        self._names_seen: set[str] = set()

    def asks_for_library(self, path: str, soname: str) -> bool:
        """Returns whether --lib names a loaded file, and remembers that it matched."""
        asked = {each for each in self._options.libraries if _is_library(each, path, soname)}
        self._unmatched_libraries -= asked
        return bool(asked)

    def note_functions(self, names: Iterable[str]) -> None:
        """Takes in what a traced library offers, to tell which globs match nothing."""
        if self._options.functions:
            self._names_seen.update(names)

    def admits(self, library: str, name: str) -> bool:
        options, plain = self._options, plain_name(name)
        is_math = "math" in options.groups and is_libm(library)
        takes_all = is_math or not (options.functions or options.groups)
        is_chosen = takes_all or self.is_named(name) or self.is_named(plain) or self._grouped(plain)
        return is_chosen and not (self._excluded(name) or self._excluded(plain))

    def unmatched_globs(self) -> list[str]:
        globs = self._options.functions
        return [glob for glob in globs if not any(map(_matcher([glob]), self._names_seen))]

    def add_gaps(self, gaps: Gaps) -> None:
        for name in sorted(self._unmatched_libraries):
            advice = "`ldd PROGRAM` lists a program's libraries."
            gaps.add(
                "no traced process loaded a library of --lib", advice, name=name, incomplete=False
            )
        for glob in self.unmatched_globs():
            advice = "Check its spelling, or add its library with --lib."
            gaps.add("no function matches -e", advice, name=glob, incomplete=False)


def is_libm(soname: str) -> bool:
    return soname.startswith("libm.so")


def library_globs(wanted: str) -> tuple[str, ...]:
    """The file names that a name given to --lib stands for."""
    stem = wanted.removeprefix("-l").removeprefix("lib")
    return wanted, f"lib{stem}", f"lib{stem}[-.]*", f"{wanted}[-.]*"


def _is_library(wanted: str, path: str, soname: str) -> bool:
    if "/" in wanted:
        return os.path.realpath(wanted) == path
    names = (soname, os.path.basename(path))
    return any(fnmatchcase(name, glob) for name in names for glob in library_globs(wanted))


def _matcher(globs: Sequence[str]) -> Callable[[str], bool]:
    pattern = re.compile("|".join(map(translate, globs)) or "(?!)")
    return functools.cache(lambda name: bool(pattern.match(name)))
