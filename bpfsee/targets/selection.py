"""Chooses processes by their executable: `--process` and `--skip-process`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, slots=True)
class ProcessFilter:
    """A glob matches the base name or the whole path. With no `include`, all are included."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def admits(self, exe: str) -> bool:
        return (not self.include or _matches(exe, self.include)) and not _matches(exe, self.exclude)


def _matches(exe: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in (os.path.basename(exe), exe))
