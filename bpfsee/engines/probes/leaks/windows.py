"""Keeps the trace of a busy service within its budget, by tracing in windows with rests between."""

import enum
import time

from bpfsee.analysis.limits import GRACE_NS

_SHORTEST_WINDOW_NS = 200_000_000  # Each ends with a scan, which a shorter one wouldn't repay.
_SWAP_NS = 2_000_000  # What putting the probes in and taking them out costs the target.
_MARGIN = 0.7  # Probes cost a real service more than they do in the loop that measures them.
_UNFELT_SHARE = 0.1  # Under this part of the budget, taken of one CPU, no throughput is lost.
_LEAST_OWN_SHARE = 0.2  # Of a window, at least this much is taken to be the target's own work.


class Phase(enum.Enum):
    TRACING = enum.auto()
    GRACE = enum.auto()  # The blocks have been scanned, and only frees are watched.
    RESTING = enum.auto()


class Windows:
    """Decides when to rest, and for how long. Costs are running totals."""

    def __init__(self, percent: float) -> None:
        self._share = _MARGIN * percent / (100 + percent)
        self._began_ns = self._opened_ns = self._due_ns = time.monotonic_ns()
        self._cost_at_opening_ns = self._rested_ns = self._window_ns = self._traced_ns = 0
        self._last_look = (self._began_ns, 0)
        self.phase = Phase.TRACING
        self.rests = 0
        self.scale = 1.0  # how many times as much happened as the last window saw

    def count_from(self, began_ns: int) -> None:
        """The first window opens when the trace begins."""
        self._began_ns = self._opened_ns = began_ns

    def should_close(self, cost_ns: int) -> bool:
        """Call it when the target has lately been slowed by more than the budget allows."""
        now_ns = time.monotonic_ns()
        (before_ns, cost_before_ns), self._last_look = self._last_look, (now_ns, cost_ns)
        is_felt = cost_ns - cost_before_ns > _UNFELT_SHARE * self._share * (now_ns - before_ns)
        is_long = now_ns - self._opened_ns >= _SHORTEST_WINDOW_NS
        return self.phase is Phase.TRACING and is_felt and is_long

    def is_due(self) -> bool:
        return self.phase is not Phase.TRACING and time.monotonic_ns() >= self._due_ns

    def close(self, cost_ns: int) -> None:
        self._window_ns = time.monotonic_ns() - self._opened_ns
        self._traced_ns += self._window_ns
        spent_ns = cost_ns - self._cost_at_opening_ns
        own_ns = max(self._window_ns - spent_ns, _LEAST_OWN_SHARE * self._window_ns)
        self.scale = 1 + self._rested_ns / own_ns
        self.rests += 1
        self.phase = Phase.GRACE

    def begin_grace(self) -> None:
        self._due_ns = time.monotonic_ns() + GRACE_NS

    def rest(self, cost_ns: int, busy_ns: int) -> None:
        """`busy_ns` is the CPU time that the target has used since the trace began."""
        cpus = max(busy_ns / (time.monotonic_ns() - self._began_ns), _UNFELT_SHARE)
        spent_ns = cost_ns - self._cost_at_opening_ns + _SWAP_NS
        self._due_ns = self._opened_ns + int(spent_ns / (self._share * cpus))
        self.phase = Phase.RESTING

    def open(self, cost_ns: int) -> None:
        now_ns = time.monotonic_ns()
        self._rested_ns = now_ns - self._opened_ns - self._window_ns
        self._opened_ns, self._cost_at_opening_ns = self._last_look = now_ns, cost_ns
        self.phase = Phase.TRACING

    def traced_share(self) -> float:
        now_ns = time.monotonic_ns()
        open_ns = now_ns - self._opened_ns if self.phase is Phase.TRACING else 0
        return (self._traced_ns + open_ns) / (now_ns - self._began_ns)
