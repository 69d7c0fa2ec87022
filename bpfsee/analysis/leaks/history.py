"""How the heap changed while it was watched."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from bpfsee.analysis.leaks.records import Holding, Origin, Process
from bpfsee.results.leaks import HeapSample

T = TypeVar("T")

_FEWEST_INTERVALS = 3
_LEAST_STEADINESS = 0.6


class Growth(NamedTuple):
    process: Process
    origin: Origin
    bytes: int
    bytes_per_second: int
    steadiness: float


class History:
    def __init__(self) -> None:
        self._heap: Series[int] = Series(45_000_000, 400)
        self._holdings: Series[dict[tuple[Process, Origin], int]] = Series(240_000_000, 12)

    def sample(
        self,
        at_ns: int,
        live_bytes: Callable[[], int],
        holdings: Callable[[], Iterable[Holding]] | None = None,
    ) -> None:
        """Calls each function only if a sample is due. Growth is found only with `holdings`."""
        self._heap.offer(at_ns, live_bytes)
        if holdings:
            self._holdings.offer(at_ns, lambda: {each[:2]: each.bytes for each in holdings()})

    def heap(self) -> list[HeapSample]:
        return [HeapSample(*sample) for sample in self._heap.samples]

    def growing(self) -> Iterator[Growth]:
        for (process, origin), size, rate, steadiness in steady_growth(self._holdings.samples):
            yield Growth(process, origin, size, rate, steadiness)


class Series(Generic[T]):
    """Evenly spaced samples over any length of time: when full, every other one goes."""

    def __init__(self, period_ns: int, most: int) -> None:
        self._period_ns, self._most = period_ns, most
        self.samples: list[tuple[int, T]] = []

    def offer(self, at_ns: int, measure: Callable[[], T]) -> None:
        if self.samples and at_ns < self.samples[-1][0] + self._period_ns:
            return
        self.samples.append((at_ns, measure()))
        if len(self.samples) > self._most:
            self.samples = self.samples[::2]
            self._period_ns *= 2


def steady_growth(samples: list[tuple[int, dict[T, int]]]) -> Iterator[tuple[T, int, int, float]]:
    """Each key that kept growing: its last size, its rate a second, and how often it rose."""
    if len(samples) <= _FEWEST_INTERVALS:
        return
    seconds = (samples[-1][0] - samples[0][0]) / 1e9
    for key, last in samples[-1][1].items():
        sizes = [sample.get(key, 0) for _, sample in samples]
        steps = [after - before for before, after in itertools.pairwise(sizes)]
        steadiness = sum(step > 0 for step in steps) / len(steps)
        # A cache that has filled up, or a buffer that comes and goes, is not growing.
        is_still_growing = last > sizes[-max(len(sizes) // 3, 2)]
        falls = -sum(step for step in steps if step < 0)
        if steadiness >= _LEAST_STEADINESS and is_still_growing and last - sizes[0] > 2 * falls:
            yield key, last, round((last - sizes[0]) / seconds), steadiness
