"""Draws a report's blocks as lines of text."""

import itertools
import math
import posixpath
import textwrap
from collections.abc import Iterable, Iterator

import click

from bpfsee.quoting import safe
from bpfsee.reporters import document as doc
from bpfsee.reporters.columns import line_up, width_of
from bpfsee.reporters.memo import Memo
from bpfsee.reporters.sources import nearby_place
from bpfsee.reporters.stacks import Fold, Source, lines_of
from bpfsee.reporters.text import brief_name, duration, frame_name, size
from bpfsee.results.common import Frame

_COLOURS = {"good": "green", "bad": "red", "warn": "yellow"}
_INLINED = " (inlined)"
_GUTTER = 2
_NARROWEST_TEXT = 14
_ROOMY_TEXT = 24
_BAR_WIDTH = 40
_EIGHTHS = " ▏▎▍▌▋▊▉"
_LEVELS = "▁▂▃▄▅▆▇█"


def _head(text: str, width: int) -> str:
    text = text[:width]
    while width_of(text) > width:
        text = text[:-1]
    return text


def shorten(text: str, width: int) -> str:
    """Cuts the middle out, since paths and C++ names differ at both ends."""
    if width_of(text) <= width:
        return text
    head = _head(text, width // 2)
    return head + "…" + _head(text[::-1], max(width - width_of(head) - 1, 0))[::-1]


class Terminal:
    def __init__(self, width: int | None, colour: bool, whole_stacks: bool = False) -> None:
        self.width = width  # None for a file or a pipe, where nothing is cut or wrapped
        self.colour = colour
        self._whole_stacks = whole_stacks
        self._frames = Memo(self._frame)

    def render(self, blocks: Iterable[doc.Block]) -> bytes:
        return "\n".join([*self.lines(blocks), ""]).encode()

    def lines(self, blocks: Iterable[doc.Block]) -> Iterator[str]:
        before: doc.Block | None = None
        for block in blocks:
            lines = list(self._draw(block))
            if not lines:
                continue
            if before is not None and _stands_apart(before, block):
                yield ""
            yield from lines
            before = block

    def _draw(self, block: doc.Block) -> Iterable[str]:
        match block:
            case doc.Verdict(text, tone):
                return self._wrapped(text, tone, bold=True)
            case doc.Heading(text):
                return self._wrapped(text, "plain", bold=True)
            case doc.Paragraph():
                return self._paragraph(block)
            case doc.Verbatim(text):
                return ["    " + safe(text)]
            case doc.Hidden(count):
                return self._wrapped(block.text(), "dim") if count else []
            case doc.Table():
                return self._table(block)
            case doc.Trace():
                return self._trace(block)
            case doc.Histogram():
                return self._histogram(block)
            case doc.Timeline():
                return self._timeline(block)

    def _paint(self, text: str, tone: doc.Tone, bold: bool = False) -> str:
        if not self.colour or not text or (tone == "plain" and not bold):
            return text
        return click.style(
            text, fg=_COLOURS.get(tone), dim=tone == "dim" or None, bold=bold or None
        )

    def _wrap(self, text: str, indent: int = 0) -> list[str]:
        text = safe(text)
        if self.width is None or width_of(text) <= self.width:
            return [text]
        # textwrap counts characters, so leave room for those that take two cells.
        room = max(self.width - max(width_of(text) - len(text), 0), self.width // 2, indent + 1)
        return textwrap.wrap(text, room, subsequent_indent=" " * indent, break_on_hyphens=False)

    def _wrapped(self, text: str, tone: doc.Tone, bold: bool = False) -> list[str]:
        return [self._paint(line, tone, bold) for line in self._wrap(text)]

    def _paragraph(self, block: doc.Paragraph) -> list[str]:
        if not block.label:
            return self._wrapped(block.text, block.tone)
        label = safe(block.label) + ":"
        first, *rest = self._wrap(f"{label} {block.text}", indent=2)
        return [self._paint(first[: len(label)], block.tone) + first[len(label) :], *rest]

    def _table(self, table: doc.Table) -> list[str]:
        if not table.rows:
            return []
        widths = self._fit(table)
        rows = [
            [self._paint(shorten(safe(row[i].text), widths[i]), row[i].tone) for i in widths]
            for row in table.rows
        ]
        titles = [self._paint(table.columns[i].title, "dim") for i in widths]
        alignments = ["right" if table.columns[i].numeric else "left" for i in widths]
        # Titles go in as a row, since tabulate pads headers by two more columns each.
        return line_up([titles, *rows], alignments)

    def _fit(self, table: doc.Table) -> dict[int, int]:
        """The width of each column to draw, by its index."""
        columns = table.columns
        widths = {
            i: max(len(columns[i].title), *(width_of(safe(row[i].text)) for row in table.rows))
            for i in table.filled_columns()
        }

        def excess() -> int:
            needed = sum(widths.values()) + _GUTTER * (len(widths) - 1)
            return 0 if self.width is None else needed - self.width

        def squeeze(floor: int) -> None:
            texts = [i for i in widths if not columns[i].numeric]
            while (
                texts and excess() > 0 and widths[i := max(texts, key=widths.__getitem__)] > floor
            ):
                widths[i] -= 1

        natural = dict(widths)
        squeeze(_ROOMY_TEXT)
        for spare in sorted(widths, key=lambda i: -columns[i].expendable):
            if excess() > 0 and columns[spare].expendable:
                widths = {i: natural[i] for i in widths if i != spare}
                squeeze(_ROOMY_TEXT)
        squeeze(_NARROWEST_TEXT)
        return widths

    def _trace(self, trace: doc.Trace) -> Iterator[str]:
        yield from self._wrapped(trace.title, trace.tone)
        for line in lines_of(trace, whole=self._whole_stacks, fold_libraries=True):
            match line:
                case Fold(text):
                    yield self._paint(self._cut(f"    … {safe(text)}"), "dim")
                case Source(text):
                    yield self._cut(f"      > {safe(text)}")
                case _:
                    yield self._frames[line]
        if not trace.stack:
            yield self._paint("    (no stack)", "dim")
        elif trace.cut:
            yield self._paint("    … outer frames are missing", "dim")

    def _cut(self, text: str) -> str:
        return text if self.width is None else shorten(text, self.width)

    def _frame(self, frame: Frame) -> str:
        name, place = safe(frame_name(frame)), safe(nearby_place(frame))
        room = math.inf if self.width is None else max(self.width - 6, 2 * _NARROWEST_TEXT)
        if width_of(name + place) > room:
            name = brief_name(name)
        if width_of(name + place) > room:
            place = shorten(posixpath.basename(place), int(room) // 2)
            name = shorten(name, int(room) - width_of(place))
        if frame.inlined and width_of(name + place + _INLINED) <= room:
            place += _INLINED
        return f"    {name}  {self._paint(place, 'dim')}".rstrip()

    def _histogram(self, histogram: doc.Histogram) -> Iterator[str]:
        yield from self._wrapped(histogram.title, "plain")
        most = max(1, *(bucket.count for bucket in histogram.buckets))
        digits = len(f"{most:,}")
        room = max(min(_BAR_WIDTH, (self.width or 100) - digits - 26), 1)
        for bucket in histogram.buckets:
            eighths = max(round(8 * room * bucket.count / most), 1) if bucket.count > 0 else 0
            bar = "█" * (eighths // 8) + _EIGHTHS[eighths % 8].strip()
            span = f"{duration(bucket.low_ns):>11} - {duration(bucket.high_ns):>7}"
            yield f"{span}  {bucket.count:>{digits},}  {bar}".rstrip()

    def _timeline(self, timeline: doc.Timeline) -> Iterator[str]:
        samples = timeline.samples
        most = max(1, *(sample.bytes for sample in samples))
        start, span = samples[0].at_ns, max(samples[-1].at_ns - samples[0].at_ns, 0) + 1
        room = max(min(60, (self.width or 100) - 4, 4 * len(samples)), 1)
        slots = itertools.groupby(samples, lambda sample: (sample.at_ns - start) * room // span)
        bars = ""
        for slot, group in slots:
            level = max(0, *(sample.bytes for sample in group)) * (len(_LEVELS) - 1) / most
            bars = bars.ljust(min(slot, room), bars[-1:] or " ") + _LEVELS[round(level)]
        yield from self._wrapped(
            f"{timeline.title} over {duration(span)}, at most {size(most)} when sampled",
            "plain",
            bold=True,
        )
        yield "    " + bars


def _stands_apart(before: doc.Block, block: doc.Block) -> bool:
    if isinstance(block, doc.Hidden):
        return not isinstance(before, doc.Table)
    if isinstance(block, doc.Verbatim) or isinstance(before, doc.Heading):
        return False
    return not (
        isinstance(block, doc.Paragraph) and isinstance(before, doc.Paragraph | doc.Verdict)
    )
