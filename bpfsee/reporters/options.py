"""Where a report goes and what it looks like. Light enough to import for `--help`."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from bpfsee.reporters.document import View
    from bpfsee.reporters.sink import Sink

# A page scrolls and sorts, so it holds more than a terminal.
PAGE_ROWS, PAGE_STACKS = 2000, 200


class OutputOptions(NamedTuple):
    kind: str
    path: str | None = None
    format: str | None = None
    top: int | None = None
    sort: str | None = None
    show: tuple[str, ...] = ()
    listen: tuple[str, int] | None = None
    interval: float | None = None  # the command's own `-i`, which must be named "interval"

    def open(self, launched: bool) -> "Sink":
        """Call before tracing: it refuses an unwritable file, an unfitting format, a busy port."""
        from bpfsee.reporters.sink import Sink

        return Sink(self, launched)

    def view(self, format: str) -> "View":
        from bpfsee.reporters.document import View

        if self.top is not None:
            return View(top=self.top, stacks=self.top, sort=self.sort, show=self.show)
        if format == "html":
            return View(top=PAGE_ROWS, stacks=PAGE_STACKS, sort=self.sort, show=self.show)
        return View(sort=self.sort, show=self.show)
