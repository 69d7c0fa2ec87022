"""Draws a report's blocks as HTML."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator

from bpfsee.quoting import safe
from bpfsee.reporters import document as doc
from bpfsee.reporters.memo import Memo
from bpfsee.reporters.own_code import is_from_toolchain
from bpfsee.reporters.text import brief_name, duration, frame_name, frame_place, size
from bpfsee.results.common import Frame

_OPEN_TRACES = 5  # in each section; the rest unfold on a click
_LONG_NAME = 60  # past this, arguments show only under the pointer
_CHART_WIDTH, _CHART_HEIGHT = 1000, 160


def escape(text: str) -> str:
    return html.escape(safe(text))


def _prose(text: str) -> str:
    return re.sub(r"`(--?[a-z][^`]*)`", r"<code>\1</code>", escape(text))


def draw(blocks: Iterable[doc.Block]) -> Iterator[str]:
    traces, frame_lines = 0, Memo(_frame)
    for block in blocks:
        match block:
            case doc.Verdict(text, tone):
                yield f'<h1 class="{tone}">{escape(text)}</h1>'
            case doc.Heading(text):
                traces = 0
                yield f"<h2>{escape(text)}</h2>"
            case doc.Paragraph(text, tone, ""):
                yield f'<p class="{tone}">{_prose(text)}</p>'
            case doc.Paragraph(text, tone, label):
                yield f'<p><b class="{tone}">{escape(label)}:</b> {_prose(text)}</p>'
            case doc.Verbatim(text):
                yield f'<pre class="verbatim">{escape(text)}</pre>'
            case doc.Hidden() if block.count:
                yield f'<p class="dim">{escape(block.text())}</p>'
            case doc.Table() if block.rows:
                yield from _table(block)
            case doc.Trace():
                traces += 1
                yield _trace(block, frame_lines, unfolded=traces <= _OPEN_TRACES)
            case doc.Histogram():
                yield from _histogram(block)
            case doc.Timeline():
                yield _timeline(block)


def _table(table: doc.Table) -> Iterator[str]:
    kinds = {i: "number" if table.columns[i].numeric else "text" for i in table.filled_columns()}
    yield '<div class="scroll"><table class="sortable"><thead><tr>'
    for i, kind in kinds.items():
        yield f'<th class="{kind}"><button>{escape(table.columns[i].title)}</button></th>'
    yield "</tr></thead><tbody>"
    for row in table.rows:
        yield "<tr>" + "".join(_cell(row[i], kind) for i, kind in kinds.items()) + "</tr>"
    yield "</tbody></table></div>"


def _cell(cell: doc.Cell, kind: str) -> str:
    value = "" if cell.value is None else f' data-value="{cell.value}"'
    return f'<td class="{kind} {cell.tone}"{value}>{escape(cell.text)}</td>'


def _frame(frame: Frame) -> str:
    name = frame_name(frame)
    markup = escape(name)
    if len(name) > _LONG_NAME:
        markup = f'<span title="{markup}">{escape(brief_name(name))}</span>'
    return f"{markup}  <i>{escape(frame_place(frame))}{' (inlined)' if frame.inlined else ''}</i>"


def _trace(trace: doc.Trace, frame_lines: Memo[Frame, str], unfolded: bool) -> str:
    lines = list(map(frame_lines.__getitem__, trace.stack))
    if trace.cut or not lines:
        lines.append("<i>… outer frames are missing</i>" if lines else "<i>(no stack)</i>")
    telling = itertools.islice(itertools.filterfalse(is_from_toolchain, trace.stack), 3)
    glance = " ← ".join(brief_name(frame_name(frame)) for frame in telling)
    frames = "\n".join(lines)
    return (
        f'<details class="trace"{" open" if unfolded else ""}><summary>'
        f'<b class="{trace.tone}">{escape(trace.title)}</b> <i>{escape(glance)}</i></summary>'
        f"<pre>{frames}</pre></details>"
    )


def _histogram(histogram: doc.Histogram) -> Iterator[str]:
    most = max(1, *(bucket.count for bucket in histogram.buckets))
    yield f'<figure class="histogram"><figcaption>{escape(histogram.title)}</figcaption><table>'
    for bucket in histogram.buckets:
        bar = f'<div style="width:{100 * bucket.count / most:.1f}%"></div>' if bucket.count else ""
        yield (
            f'<tr><td class="number dim">{duration(bucket.low_ns)} to {duration(bucket.high_ns)}'
            f'</td><td class="number">{bucket.count:,}</td><td class="bar">{bar}</td></tr>'
        )
    yield "</table></figure>"


def _timeline(timeline: doc.Timeline) -> str:
    samples = timeline.samples
    most = max(1, *(sample.bytes for sample in samples))
    start, end = samples[0].at_ns, samples[-1].at_ns
    points = " ".join(
        f"{_CHART_WIDTH * (sample.at_ns - start) / max(end - start, 1):.1f},"
        f"{_CHART_HEIGHT * (1 - sample.bytes / most):.1f}"
        for sample in samples
    )
    return (
        f'<h2>{escape(timeline.title)} over time</h2><figure class="timeline">'
        f'<div class="axis y"><span>{size(most)}</span><span>{size(most / 2)}</span><span>0</span>'
        f'</div><svg viewBox="0 0 {_CHART_WIDTH} {_CHART_HEIGHT}" preserveAspectRatio="none">'
        f'<polygon points="0,{_CHART_HEIGHT} {points} {_CHART_WIDTH},{_CHART_HEIGHT}"/>'
        f'<polyline points="{points}"/></svg><div class="axis x"><span>{duration(start)}</span>'
        f"<span>{duration((start + end) / 2)}</span><span>{duration(end)}</span></div></figure>"
    )
