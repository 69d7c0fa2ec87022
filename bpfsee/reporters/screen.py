"""The redrawn, top-like screen of `-i` on a terminal."""

import contextlib
import dataclasses
import os

from bpfsee.files.destination import Stream
from bpfsee.reporters import document as doc
from bpfsee.reporters.keys import Keys
from bpfsee.reporters.layouts import blocks
from bpfsee.reporters.terminal import Terminal
from bpfsee.results.common import Result
from bpfsee.results.kinds import KINDS

_ENTER, _LEAVE = "\x1b[?1049h", "\x1b[?1049l"
_SAVE_CURSOR, _RESTORE_CURSOR, _DOWN = "\x1b7", "\x1b8", "\x1bD"
_CLEAR_BELOW, _SCROLL_ALL = "\x1b[J", "\x1b[r"


class Screen:
    """Takes the alternate screen, or the lower part of one that a launched program writes to.

    The program's lines then scroll by above, and none of them is drawn over. The keys are the
    program's too.
    """

    def __init__(self, stream: Stream, view: doc.View, *, fill: bool, shared: bool) -> None:
        """With `fill`, tables grow to the screen's height."""
        self._stream = stream
        self._view = view
        self._fill = fill
        self._shared = shared
        self._shown: Result | None = None
        self._previous: Result | None = None  # the update before that: the base of the rates
        self._is_paused = False
        self._keys: Keys | None = None
        if not shared:
            with contextlib.suppress(OSError):  # it isn't bpfsee's own terminal
                os.tcgetpgrp(stream.fd)
                self._keys = Keys()
        self._size: os.terminal_size | None = None  # for which the terminal is set up

    def draw(self, result: Result) -> None:
        if not self._is_paused:
            self._previous, self._shown = self._shown, result
            self._redraw()

    def answer_keys(self) -> bool:
        """Returns whether the user has quit."""
        pressed = self._keys.pressed().lower() if self._keys else b""
        if pressed.startswith(b"\x1b"):  # a function key, such as F2, ends in a letter too
            return False
        if self._shown and pressed:
            sorts = [None, *KINDS[self._shown.kind].sort_keys]
            sort = sorts[(sorts.index(self._view.sort) + pressed.count(b"s")) % len(sorts)]
            self._view = dataclasses.replace(self._view, sort=sort)
            self._is_paused ^= bool((pressed.count(b"p") + pressed.count(b" ")) % 2)
            with contextlib.suppress(OSError):
                self._redraw()
        return b"q" in pressed

    def _redraw(self) -> None:
        result = self._shown
        assert result
        size = self._stream.size() or os.terminal_size((80, 24))
        above = max(size.lines // 5, 2) if self._shared else 0
        height = max(size.lines - above, 2)
        if self._shared:
            lines = ["─" * size.columns, *self._lines(result, size.columns, height - 1)]
        elif self._keys:
            lines = self._lines(result, size.columns, height - 1)
            lines += [""] * (height - 1 - len(lines)) + [self._key_line()[: size.columns]]
        else:
            lines = self._lines(result, size.columns, height)
        text = ""
        if size != self._size:
            text = self._give_back() + self._take(above, height)
        self._size = size
        # Clearing after a line that fills the width would take its last character.
        rows = (f"\x1b[{above + 1 + i}H\x1b[K{line}" for i, line in enumerate(lines))
        rest = f"\x1b[{above + 1 + len(lines)}H{_CLEAR_BELOW}" if len(lines) < height else ""
        self._stream.write(f"{text}{_SAVE_CURSOR}{''.join(rows)}{rest}{_RESTORE_CURSOR}".encode())

    def _key_line(self) -> str:
        pause = "p resume (paused; tracing goes on)" if self._is_paused else "p pause"
        return f"q quit   s sort ({self._view.sort or 'default'})   {pause}"

    def close(self) -> None:
        if self._keys:
            self._keys.close()
            self._keys = None
        text, self._size = self._give_back(), None
        self._stream.write(text.encode())

    def _take(self, above: int, height: int) -> str:
        if not self._shared:
            return f"{_ENTER}\x1b[{height}H"
        make_room = f"{_DOWN * height}\x1b[{height}A"
        return f"{make_room}{_SAVE_CURSOR}\x1b[1;{above}r{_RESTORE_CURSOR}"

    def _give_back(self) -> str:
        if self._size is None:
            return ""
        if not self._shared:
            return _LEAVE
        return f"{_SAVE_CURSOR}{_SCROLL_ALL}{_RESTORE_CURSOR}{_CLEAR_BELOW}"

    def _lines(self, result: Result, columns: int, height: int) -> list[str]:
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
        return lines
