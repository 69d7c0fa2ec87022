"""Measures text in terminal cells, and lines it up in columns."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Sequence

# Reports are written in ASCII and a few signs, all of which take one cell.
_UNUSUAL = re.compile(r"[^\x00-\x7fµ…·≥←]")


def width_of(text: str) -> int:
    if text.isascii() or not _UNUSUAL.search(text):
        return len(text)
    from wcwidth import wcswidth

    return wcswidth(text)


def line_up(rows: Sequence[Sequence[str]], alignments: Sequence[str]) -> list[str]:
    if any(_UNUSUAL.search(cell) for row in rows for cell in row):
        tabulate = importlib.import_module("tabulate").tabulate
    else:
        tabulate = narrow_tabulate()
    text: str = tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=alignments)
    return text.split("\n")


@functools.cache
def narrow_tabulate() -> Callable[..., str]:
    """Returns a tabulate that may take every character to be one cell wide.

    tabulate loads wcwidth if it can, which is a fifth of a short run. So this hides wcwidth, and
    keeps the resulting copy out of `sys.modules`, where others expect the whole one.
    """
    is_hidden = not {"tabulate", "wcwidth"} & sys.modules.keys()
    if is_hidden:
        sys.modules["wcwidth"] = None  # type: ignore[assignment]
    try:
        from tabulate import tabulate
    finally:
        if is_hidden:
            del sys.modules["wcwidth"]
            sys.modules.pop("tabulate", None)
    return tabulate
