"""The report of `bpfsee fault`."""

from collections import Counter
from collections.abc import Iterator

from bpfsee.quoting import shell_line
from bpfsee.reporters import document as doc
from bpfsee.reporters.document import Cell, Column
from bpfsee.reporters.layouts import parts
from bpfsee.results.fault import REASONS, FaultResult, Injection
from bpfsee.wording import injected_phrases, signal_name


def layout(result: FaultResult, view: doc.View) -> Iterator[doc.Block]:
    yield _verdict(result)
    for injection in result.injections:
        yield doc.Trace(_title(injection), injection.stack, tone="warn")
    if result.crash_signal:
        yield doc.Trace(
            f"Killed by {signal_name(result.crash_signal)}", result.crash_stack, tone="bad"
        )
    ranked = sorted(result.functions, key=lambda row: (-row.injected, -row.calls))
    shown = view.first_rows(ranked)
    titles = ("CALLS", "INJECTED", "LEFT WHOLE")
    rows = [
        [
            Cell(row.name),
            parts.count_cell(row.calls),
            parts.count_cell(row.injected),
            parts.count_cell(sum(row.left_whole.values())) if row.left_whole else Cell(),
        ]
        for row in shown
    ]
    yield doc.Table([Column("FUNCTION", numeric=False), *map(Column, titles)], rows)
    yield doc.Hidden(len(ranked) - len(shown), "function")
    reasons = sum((Counter(row.left_whole) for row in ranked), Counter[str]())
    yield doc.Table(
        [Column("LEFT WHOLE"), Column("BECAUSE", numeric=False)],
        [[parts.count_cell(n), Cell(REASONS.get(why, why))] for why, n in reasons.most_common()],
    )
    if result.replay:
        yield doc.Heading("To repeat this run")
        yield doc.Verbatim(shell_line(["bpfsee", *result.replay]))


def _verdict(result: FaultResult) -> doc.Verdict:
    if phrases := injected_phrases(result):
        what = " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))
        full = ", and stdout was full" if result.stdout_full else ""
        return doc.Verdict(f"Injected {what} with seed {result.seed}{full}")
    if result.stdout_full:
        return doc.Verdict("Stdout was full: every write to it failed with ENOSPC")
    return doc.Verdict(
        f"Nothing was injected, so this run tested nothing (seed {result.seed})", "bad"
    )


def _title(injection: Injection) -> str:
    if injection.function == "memcpy":
        return "memcpy was given areas that overlap"
    call = injection.function + (f" on {injection.path}" if injection.path else "")
    return f"{call} failed with {injection.errno}" if injection.errno else f"{call} was cut short"
