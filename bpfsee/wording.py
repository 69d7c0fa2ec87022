"""Phrases that both results and reports use."""

import signal
from collections import Counter
from typing import TYPE_CHECKING

from bpfsee.results.common import Exit

if TYPE_CHECKING:
    from bpfsee.results.fault import FaultResult

_TRANSFERS = {
    "sendfile": "transfer",
    "read": "read",
    "recv": "read",
    "write": "write",
    "send": "write",
}
_SURPRISES = {
    "realloc": "surprising realloc",
    "qsort": "unstable sort",
    "rand": "extreme random number",
    "libm": "inexact maths result",
    "memcpy": "memcpy abort",
    **dict.fromkeys(("clock_gettime", "gettimeofday", "time"), "uneven clock reading"),
}


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def bytes_in_blocks(size: int, blocks: int) -> str:
    return f"{counted(size, 'byte')} in {counted(blocks, 'block')}"


def signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def ending(exit_: Exit) -> str:
    return f"status {exit_.code}" if exit_.signal is None else signal_name(exit_.signal)


def injected_phrases(result: "FaultResult") -> list[str]:
    """Returns phrases such as "30 short reads" and "1 failed malloc call", the commonest first."""
    counts: Counter[str] = Counter()
    for row in result.functions:
        nouns = (noun for stem, noun in _TRANSFERS.items() if stem in row.name)
        counts[f"short {next(nouns, 'transfer')}"] += row.shortened
        counts[f"failed {row.name} call"] += row.failed
        counts[_SURPRISES.get(row.name, "junk-filled block")] += row.quirks
        counts["fault"] += row.injected - row.shortened - row.failed - row.quirks
    return [counted(count, noun) for noun, count in counts.most_common() if count > 0]
