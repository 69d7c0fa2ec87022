"""The bars of `bar_of` in bpf/common.h."""

from collections.abc import Mapping

from bpfsee.results.common import Bucket


def buckets(counts: Mapping[int, int]) -> list[Bucket]:
    return [Bucket(_low_ns(bar), _low_ns(bar + 1), counts[bar]) for bar in sorted(counts)]


def _low_ns(bar: int) -> int:
    shift = max(bar // 4 - 1, 0)
    return bar - 4 * shift << shift
