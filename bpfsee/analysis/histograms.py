"""The bars of `bar_of` in bpf/common.h."""

from collections import Counter
from collections.abc import Iterable

from bpfsee.results.common import Bucket


def buckets(bars: Iterable[tuple[int, int]]) -> list[Bucket]:
    """From bars with their counts. A bar may come more than once."""
    counts = Counter[int]()
    for bar, count in bars:
        counts[bar] += count
    return [Bucket(_low_ns(bar), _low_ns(bar + 1), counts[bar]) for bar in sorted(counts)]


def _low_ns(bar: int) -> int:
    shift = max(bar // 4 - 1, 0)
    return bar - 4 * shift << shift
