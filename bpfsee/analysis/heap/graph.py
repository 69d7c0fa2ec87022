"""From who points to whom, to valgrind's four states."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.results.leaks import State

STATES: tuple[State, ...] = ("lost", "indirect", "possible", "reachable")
LOST, INDIRECT, POSSIBLE, REACHABLE = range(len(STATES))

_WIDE = 64  # With this many blocks pending, a step in numpy beats a loop.
_STEP = 1 << 16  # One step takes about this many blocks or pointers, which bounds its memory.
_MILESTONE = 61  # Every 61st block is one. A prime doesn't fall in step with a program's pattern.
_LONGEST_LEAP = 600
_PATIENCE = 10_000  # single steps, after which leaps are worth their making

Indexes = NDArray[np.int32]
States = NDArray[np.uint8]
Marks = NDArray[Any]


class Graph(NamedTuple):
    """Block b's pointers are `targets[firsts[b] : firsts[b + 1]]`.

    A target is a block's number. For a pointer that leads only into the block's middle, the
    count of blocks is added to it.
    """

    firsts: Indexes
    targets: Indexes

    def pointers_from(self, blocks: Indexes) -> Iterator[tuple[Indexes, Indexes]]:
        """Batches of sources and targets."""
        for at in range(0, len(blocks), _STEP):
            sources = blocks[at : at + _STEP]
            stops = self.firsts[1:][sources]
            counts = stops - self.firsts[sources]
            ends: Indexes = np.cumsum(counts, dtype=np.int32)
            total = int(ends[-1])
            for low in range(0, total, 2 * _STEP):
                high = min(low + 2 * _STEP, total)
                is_part = high - low < total
                taken: Any = np.diff(np.clip(ends, low, high), prepend=low) if is_part else counts
                owners = np.repeat(np.arange(len(sources)), taken)
                yield sources[owners], self.targets[(stops - ends)[owners] + np.arange(low, high)]


def judge(graph: Graph, roots: Sequence[tuple[Indexes, Marks]]) -> Marks:
    """Gives each block its state, or if it is reachable, the mark of the nearest root.

    Each of `roots` has targets, and for each a mark of REACHABLE or above. Earlier ones claim
    blocks first. Afterwards the graph's targets are plain numbers of blocks.
    """
    count = len(graph.firsts) - 1
    flood = _Flood(graph, np.zeros(2 * count, roots[0][1].dtype))
    for targets, marks in roots:
        flood.spread(targets, marks)
    states, middles = flood.marks[:count], flood.marks[count:]
    np.subtract(graph.targets, count, out=graph.targets, where=graph.targets >= count)
    entries = np.flatnonzero(middles).astype(np.int32)
    flood.spread(entries, np.full(len(entries), POSSIBLE, states.dtype))
    flood.mark_indirect()
    return states


class _Flood:
    """Passes marks on to blocks that are still LOST, breadth first.

    The second half of `marks` is for the middles of the blocks, which lead no further.
    """

    def __init__(self, graph: Graph, marks: Marks) -> None:
        self.marks = marks
        self._graph = graph
        self._count = len(marks) // 2
        self._narrow_steps = 0
        self._leaps: list[memoryview] = []
        self._views = marks.data, graph.firsts.data, graph.targets.data

    def spread(self, targets: Indexes, marks: Marks) -> None:
        self._go_on(self._claim(targets, marks))

    def mark_indirect(self) -> None:
        """Each lost block in turn claims all that it leads to, earlier claimants included."""
        firsts, marks = self._graph.firsts, self._views[0]
        is_parent = self.marks[: self._count] == LOST
        is_parent &= firsts[1:] > firsts[:-1]
        is_leader = np.zeros(self._count, bool)
        parents = np.flatnonzero(is_parent).astype(np.int32)
        for sources, targets in self._graph.pointers_from(parents):
            # The order doesn't matter for a block that leads nowhere.
            ends = targets[~is_parent[targets]]
            self.marks[ends[self.marks[ends] == LOST]] = INDIRECT
            is_leader[sources[is_parent[targets]]] = True
        for leader in np.flatnonzero(is_leader).data:
            if marks[leader] == LOST:
                marks[leader] = INDIRECT  # so that a cycle doesn't claim its own leader
                self._go_on(self._step_narrow([leader]))
                marks[leader] = LOST

    def _go_on(self, front: Indexes) -> None:
        pending = deque([front])  # A wide front stays in pieces, which are freed one by one.
        while pending:
            front = pending.popleft()
            while pending and len(front) < _STEP // 2:
                front = np.concatenate([front, pending.popleft()])
            if 0 < len(front) < _WIDE:
                front = self._step_narrow(front.tolist())
            for sources, targets in self._graph.pointers_from(front):
                pending.append(self._claim(targets, self.marks[sources]))

    def _step_narrow(self, front: list[int]) -> Indexes:
        """Advances one block at a time, until the front is wide or empty."""
        (marks, firsts, targets), count = self._views, self._count
        while 0 < len(front) < _WIDE:
            following: list[int] = []
            for block in front:
                first, stop, mark = firsts[block], firsts[block + 1], marks[block]
                if stop - first > 4 * _WIDE:
                    return np.array([*front, *following], np.int32)
                for target in targets[first:stop]:
                    if not marks[target]:
                        marks[target] = mark
                        if target < count:
                            following.append(target)
                if not block % _MILESTONE:
                    following += self._leap_from(block)
            front = following
        return np.array(front, np.int32)

    def _leap_from(self, block: int) -> list[int]:
        """Claims the milestones further along a list, so that the front gets wide."""
        self._narrow_steps += _MILESTONE
        if len(self._leaps) < 2 and self._narrow_steps > _PATIENCE + self._count // 200:
            self._leaps.append(self._measure_leaps(by_last_link=bool(self._leaps)))
            self._narrow_steps = 0
        marks, claimed = self._views[0], []
        for leaps in self._leaps:
            milestone = leaps[block // _MILESTONE]
            while not marks[milestone]:
                marks[milestone] = marks[block]
                claimed.append(milestone)
                milestone = leaps[milestone // _MILESTONE]
        return claimed

    def _measure_leaps(self, by_last_link: bool) -> memoryview:
        """For each milestone, the next one along each block's first open link, or its last.

        One of the two leads on in most lists. All milestones walk at once, which numpy does well.
        """
        firsts, count = self._graph.firsts, self._count
        is_open = np.zeros(2 * count, bool)
        is_open[:count] = (self.marks[:count] == LOST) & (firsts[1:] > firsts[:-1])
        links = np.full(count, -1, np.int32)
        order = 1 if by_last_link else -1  # Of several values for one place, numpy keeps the last.
        for first in range(0, count, _STEP):
            blocks = first + np.flatnonzero(is_open[first : first + _STEP]).astype(np.int32)
            for sources, targets in self._graph.pointers_from(blocks):
                leads_on = is_open[targets]
                links[sources[leads_on][::order]] = targets[leads_on][::order]
        places = np.arange(0, count, _MILESTONE, dtype=np.int32)
        leaps, walkers = places.copy(), np.arange(len(places))
        for _ in range(_LONGEST_LEAP):
            places = links[places]
            has_arrived = places // _MILESTONE * _MILESTONE == places
            leaps[walkers[has_arrived]] = places[has_arrived]
            goes_on = ~has_arrived & (places >= 0)
            walkers, places = walkers[goes_on], places[goes_on]
        return leaps.data

    def _claim(self, targets: Indexes, marks: Marks) -> Indexes:
        """Marks the targets that are LOST, and returns those blocks in order."""
        is_fresh = self.marks[targets] == LOST
        fresh = targets[is_fresh]
        self.marks[fresh] = marks[is_fresh]
        fresh.sort()
        is_kept = fresh < self._count
        is_kept[1:] &= fresh[1:] != fresh[:-1]
        return np.asarray(fresh[is_kept])
