"""A diff as a table, a page, JSON or CSV."""

from collections.abc import Iterator, Sequence

from bpfsee.comparing.diff import Change, Diff
from bpfsee.reporters import document as doc
from bpfsee.reporters.document import Cell, Column
from bpfsee.reporters.own_code import calling_line, is_one_line
from bpfsee.reporters.text import counted, duration
from bpfsee.results.codec import encode_as

_FROM_ZERO = 1e300  # sorts above any percentage
_TRENDS = {"grew": "Grew", "new": "New", "shrank": "Shrank", "gone": "Gone"}


def render(diff: Diff, format: str, view: doc.View, width: int | None, colour: bool) -> bytes:
    if format == "json":
        return encode_as("diff", diff)
    if format == "csv":
        from bpfsee.reporters import csv

        names = "trend section name figure old new percent exceeds stack"
        return csv.write_rows(csv.columns(diff.changes, names))
    if format == "html":
        from bpfsee.reporters.html import page

        return page("bpfsee diff", _layout(diff, view), view)
    from bpfsee.reporters.terminal import Terminal

    return Terminal(width, colour, whole_stacks=not view.stacks).render(_layout(diff, view))


def _layout(diff: Diff, view: doc.View) -> Iterator[doc.Block]:
    yield verdict_of(diff)
    targets = dict.fromkeys(filter(None, (diff.old_target, diff.new_target)))
    yield doc.Paragraph(" · ".join(filter(None, (diff.of, " → ".join(targets)))), "dim")
    yield from (doc.Paragraph(note, "warn") for note in diff.notes)
    yield from _section("Totals", [c for c in diff.changes if c.section == "total"], view)
    for trend, title in _TRENDS.items():
        changes = [c for c in diff.changes if c.trend == trend and c.section != "total"]
        yield from _section(title, changes, view)


def verdict_of(diff: Diff) -> doc.Verdict:
    if diff.fail_above is None:
        trends = [change.trend for change in diff.changes if change.section != "total"]
        parts = [f"{trends.count(trend):,} {trend}" for trend in _TRENDS if trend in trends]
        if not diff.changes:
            return doc.Verdict("No counts or bytes changed", "good" if diff.complete else "warn")
        return doc.Verdict(f"Changed figures: {', '.join(parts) or 'totals only'}")
    limit = f"by more than {diff.fail_above:g}%"
    if diff.exceeded:
        count = sum(change.exceeds for change in diff.changes)
        return doc.Verdict(f"Failed: {counted(count, 'figure')} grew {limit}", "bad")
    if not diff.complete:
        return doc.Verdict("No verdict: a result is incomplete", "warn")
    return doc.Verdict(f"Passed: no gated count or bytes grew {limit}", "good")


def _section(title: str, changes: Sequence[Change], view: doc.View) -> Iterator[doc.Block]:
    if not changes:
        return
    yield doc.Heading(title)
    rows = [change for change in changes if _fits_a_row(change)]
    shown = view.first_rows(rows)
    texts = [Column("NAME", numeric=False), Column("FIGURE", numeric=False)]
    numbers = [Column("OLD"), Column("NEW"), Column("CHANGE", expendable=1), Column("PERCENT")]
    yield doc.Table([*texts, *numbers, Column("GATE", numeric=False)], list(map(_cells, shown)))
    yield doc.Hidden(len(rows) - len(shown), "row")

    # The changes of one entry share their stack object.
    by_stack: dict[tuple[int, str], list[Change]] = {}
    for change in changes:
        if not _fits_a_row(change):
            by_stack.setdefault((id(change.stack), change.name), []).append(change)
    stacks = view.first_stacks(list(by_stack.values()))
    for group in stacks:
        figures = ", ".join(map(_phrase, group))
        failed = any(change.exceeds for change in group)
        text = f"{group[0].name}: {figures}{', over the limit' if failed else ''}"
        yield doc.Trace(text, group[0].stack, tone="bad" if failed else _tone(group[0]))
    yield doc.Hidden(len(by_stack) - len(stacks), "stack")


def _fits_a_row(change: Change) -> bool:
    return not change.stack or (change.section == "caller" and is_one_line(change.stack))


def _name(change: Change) -> str:
    if change.section == "distribution":
        return f"{change.name} (distribution)"
    return f"{change.name} ← {calling_line(change.stack)}" if change.stack else change.name


def _value(change: Change, value: int) -> str:
    return duration(value) if change.figure == "time_ns" else f"{value:,}"


def _figure(change: Change) -> str:
    return change.figure.removesuffix("_ns").replace("_", " ")


def _percent(change: Change) -> str:
    return "from 0" if change.percent is None else f"{change.percent:+,.1f}%"


def _tone(change: Change) -> doc.Tone:
    return "bad" if change.exceeds else "warn" if change.new > change.old else "good"


def _phrase(change: Change) -> str:
    values = f"{_value(change, change.old)} → {_value(change, change.new)} {_figure(change)}"
    return f"{values} ({_percent(change)})" if change.old and change.new else values


def _cells(change: Change) -> list[Cell]:
    step, tone = change.new - change.old, _tone(change)
    unit = "ns" if change.figure == "time_ns" else "bytes" if "bytes" in change.figure else "count"
    return [
        Cell(_name(change)),
        Cell(_figure(change), tone="dim"),
        Cell(_value(change, change.old), change.old, unit=unit),
        Cell(_value(change, change.new), change.new, unit=unit),
        Cell(("+" if step > 0 else "-") + _value(change, abs(step)), step, tone, unit),
        Cell(_percent(change), _FROM_ZERO if change.percent is None else change.percent, tone),
        Cell("over" if change.exceeds else "", tone="bad"),
    ]
