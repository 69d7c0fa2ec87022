"""Tells when a trace has lately cost its target more than it may."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BURST_NS = 500_000_000  # how much quiet time can be saved up
_MARGIN = 0.8  # probes cost a real service more than they do in the loop that measures them


class Budget:
    """A token bucket. `percent` is time added for each 100 of the target's own."""

    def __init__(self, percent: float, now_ns: int) -> None:
        self._share = _MARGIN * percent / (100 + percent)
        self._credit_ns = self._capacity_ns = self._share * _BURST_NS
        self._checked_ns = self._mark_ns = now_ns
        self._total_ns = 0
        self._spent_at_mark: NDArray[Any] = np.zeros(0, np.int64)

    def overdraft(self, now_ns: int, spent_ns: NDArray[Any]) -> tuple[NDArray[Any], int] | None:
        """`spent_ns` holds running totals. When the credit has run out, gives what each has grown
        by since it began to fall, and how much all together were allowed to."""
        total_ns = int(spent_ns.sum())
        earned_ns = self._share * (now_ns - self._checked_ns)
        self._credit_ns += earned_ns - (total_ns - self._total_ns)
        self._checked_ns, self._total_ns = now_ns, total_ns
        if 0 <= self._credit_ns < self._capacity_ns:
            return None
        recent = spent_ns.copy()
        recent[: len(self._spent_at_mark)] -= self._spent_at_mark
        allowed_ns = int(self._share * (now_ns - self._mark_ns))
        is_overdrawn = self._credit_ns < 0
        self._credit_ns = self._capacity_ns / 2 if is_overdrawn else self._capacity_ns
        self._mark_ns, self._spent_at_mark = now_ns, spent_ns
        return (recent, allowed_ns) if is_overdrawn else None
