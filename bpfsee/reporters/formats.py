"""Chooses a format, and renders a result in it. A format's module loads only when asked for."""

import importlib
import os.path
from typing import TYPE_CHECKING

from bpfsee.errors import UsageError
from bpfsee.results.kinds import OUTPUTS

if TYPE_CHECKING:
    from bpfsee.reporters.document import View
    from bpfsee.results.common import Result

_BY_EXTENSION = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
    ".folded": "folded",
    ".collapsed": "folded",
    ".pprof": "pprof",
    ".pb.gz": "pprof",
    ".prom": "prometheus",
    ".xml": "junit",
    ".sarif": "sarif",
    ".sarif.json": "sarif",
    ".supp": "suppressions",
}


def format_of(path: str) -> str | None:
    name = os.path.basename(path).lower()
    ending = max((end for end in _BY_EXTENSION if name.endswith(end)), key=len, default="")
    return _BY_EXTENSION.get(ending)


def check_fits(format: str, kind: str) -> None:
    if format not in OUTPUTS[kind].formats:
        raise UsageError(
            f"the {format} format doesn't fit a {kind} result. "
            f"Choose --format from {', '.join(OUTPUTS[kind].formats)}."
        )


def render(
    result: "Result",
    format: str = "table",
    view: "View | None" = None,
    *,
    width: int | None = None,
    colour: bool = False,
) -> bytes:
    """The whole report. `width` and `colour` are a terminal's, and matter only to a table."""
    from bpfsee.reporters.document import View

    check_fits(format, result.kind)
    view = view or View()
    if format == "json":
        from bpfsee.results.codec import encode

        return encode(result)
    if format == "table":
        from bpfsee.reporters.layouts import blocks
        from bpfsee.reporters.terminal import Terminal

        return Terminal(width, colour, whole_stacks=not view.stacks).render(blocks(result, view))
    rendered: bytes = importlib.import_module(f"bpfsee.reporters.{format}").render(result, view)
    return rendered
