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

    def admits(self, *paths: str) -> bool:
        """The paths are names of one executable, such as a link and its target."""
        is_included = not self.include or _matches(paths, self.include)
        return is_included and not _matches(paths, self.exclude)


def _matches(paths: Sequence[str], globs: Sequence[str]) -> bool:
    names = [name for path in paths if path for name in (os.path.basename(path), path)]
    return any(fnmatchcase(name, glob) for glob in globs for name in names)
