"""Where a report goes and what it looks like. Light enough to import for `--help`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from bpfsee.errors import UsageError
from bpfsee.reporters.formats import format_of

if TYPE_CHECKING:
    from bpfsee.reporters.document import View
    from bpfsee.reporters.sink import Sink

# A page scrolls and sorts, so it holds more than a terminal.
PAGE_ROWS, PAGE_STACKS = 2000, 200


class OutputOptions(NamedTuple):
    kind: str
    paths: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    top: int | None = None
    sort: str | None = None
    show: tuple[str, ...] = ()
    listen: tuple[str, int] | None = None
    interval: float | None = None  # the command's own `-i`, which must be named "interval"

    def open(self, launched: bool) -> "Sink":
        """Call before tracing: it refuses an unwritable file, an unfitting format, a busy port."""
        from bpfsee.reporters.sink import Sink

        return Sink(self, launched)

    def reports(self) -> list[tuple[str | None, str | None]]:
        """Each report's file and format, as far as the user chose them.

        Formats go with files in order. A single one among several files is for those whose
        extension names none.
        """
        paths: Sequence[str | None] = self.paths or [None]
        if len({os.path.abspath(path) for path in self.paths}) < len(self.paths):
            raise UsageError("-o names one file twice. Give each format a file of its own.")
        if len(self.formats) == len(paths):
            return list(zip(paths, self.formats, strict=True))
        if len(self.formats) > 1:
            raise UsageError("give each --format its own -o, as in `-o a.xml -o a.sarif`.")
        return [(path, format_of(path or "") or next(iter(self.formats), None)) for path in paths]

    def view(self, format: str) -> "View":
        from bpfsee.reporters.document import View

        if self.top is not None:
            return View(top=self.top, stacks=self.top, sort=self.sort, show=self.show)
        if format == "html":
            return View(top=PAGE_ROWS, stacks=PAGE_STACKS, sort=self.sort, show=self.show)
        return View(sort=self.sort, show=self.show)
