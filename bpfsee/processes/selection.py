"""Chooses processes by their names: `--process` and `--skip-process`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from bpfsee.results.common import Gap, Result

_MOST_LISTED = 20


@dataclass(frozen=True, slots=True)
class ProcessFilter:
    """A glob matches the base name or the whole path. With no `include`, all are included."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    @property
    def is_selective(self) -> bool:
        return bool(self.include or self.exclude)

    def admits(self, *names: str) -> bool:
        """Give all that a report may call one process: its path, a link's target, its `comm`."""
        is_included = not self.include or _matches(names, self.include)
        return is_included and not _matches(names, self.exclude)


@dataclass(frozen=True, slots=True)
class Roster(ProcessFilter):
    """A filter for one run. It remembers whom it was asked about, to tell if it chose nothing."""

    _asked: dict[tuple[str, ...], bool] = field(default_factory=dict, init=False, compare=False)

    def admits(self, *names: str) -> bool:
        if not self.is_selective:
            return True
        if names not in self._asked:
            self._asked[names] = ProcessFilter.admits(self, *names)
        return self._asked[names]

    def mismatch(self) -> Gap | None:
        """Says so if a `--process` has matched nothing, or if no process was left."""
        asked = [names for names in self._asked if any(names)]
        if unmatched := _unmatched(self.include, asked):
            cause = f"no process matched --process {', '.join(unmatched)}"
        elif asked and not any(map(self._asked.get, asked)):
            cause = "--skip-process left no process"
        else:
            return None
        ran = sorted({os.path.basename(name) for names in asked for name in names if name})
        listed = ", ".join(ran[:_MOST_LISTED] + ["…"] * (len(ran) > _MOST_LISTED))
        return Gap(cause, 1, f"These ran: {listed}." if ran else "None ran.", incomplete=True)

    def add_gaps_to(self, result: Result) -> None:
        if gap := self.mismatch():
            result.complete = False
            result.gaps.insert(0, gap)
        if unmatched := _unmatched(self.exclude, list(self._asked)):
            result.notes.append(f"No process matched --skip-process {', '.join(unmatched)}.")


def is_mismatch(gap: Gap) -> bool:
    """Whether this is the gap that `Roster.mismatch` gives."""
    return gap.cause.startswith(("no process matched --process", "--skip-process left no"))


def _unmatched(globs: Sequence[str], asked: Sequence[tuple[str, ...]]) -> list[str]:
    return [glob for glob in globs if not any(_matches(names, [glob]) for names in asked)]


def _matches(paths: Iterable[str], globs: Sequence[str]) -> bool:
    names = [name for path in paths if path for name in (os.path.basename(path), path)]
    return any(fnmatchcase(name, glob) for glob in globs for name in names)
