"""How every engine words a trace that ended before its target did."""

from bpfsee.results.gaps import Gaps


def note_outliving(gaps: Gaps, process: str) -> None:
    cause = "processes outlived the command, and were traced only until it ended"
    gaps.add(cause, "--wait-all waits for them.", name=process)


def note_over_budget(gaps: Gaps, percent: float) -> None:
    cause = f"the trace ended early, as it cost over {percent:g}%"
    gaps.add(cause, "Raise --max-overhead, or turn it off with 0.")
