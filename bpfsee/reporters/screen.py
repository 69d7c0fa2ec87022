"""The redrawn, top-like screen of `-i` on a terminal."""

import dataclasses
import os

from bpfsee.reporters import document as doc
from bpfsee.reporters.destination import Stream
from bpfsee.reporters.layouts import blocks
from bpfsee.reporters.terminal import Terminal
from bpfsee.results.common import Result

_ENTER, _LEAVE = "\x1b[?1049h", "\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


class Screen:
    def __init__(self, stream: Stream, view: doc.View, *, fill: bool) -> None:
        """With `fill`, tables grow to the screen's height."""
        self._stream = stream
        self._view = view
        self._fill = fill
        self._previous: Result | None = None

    def draw(self, result: Result) -> None:
        columns, height = self._stream.size() or os.terminal_size((80, 24))
        # The first rates count from the start.
        view = dataclasses.replace(self._view, previous=self._previous or type(result)())
        if self._fill or not 0 < view.top < height:
            view = dataclasses.replace(view, top=height)
        terminal = Terminal(columns, self._stream.has_colour())
        lines = list(terminal.lines(blocks(result, view)))
        while len(lines) > height and view.top > 3:
            spare_rows = min(len(lines) - height, view.top // 3)
            view = dataclasses.replace(view, top=view.top - spare_rows)
            lines = list(terminal.lines(blocks(result, view)))
        if len(lines) > height:
            lines[height - 1 :] = ["… the final report has the rest"[:columns]]
        # Clearing after a line that fills the width would take its last character.
        text = "\r\n".join(_CLEAR_LINE + line for line in lines)
        text += "\r\n" + _CLEAR_BELOW if len(lines) < height else ""
        start = _ENTER if self._previous is None else ""
        self._previous = result
        self._stream.write((start + _HOME + text).encode())

    def close(self) -> None:
        """Brings back what the terminal showed before."""
        if self._previous is not None:
            self._previous = None
            self._stream.write(_LEAVE.encode())
