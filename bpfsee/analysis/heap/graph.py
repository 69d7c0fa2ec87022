"""From who points to whom, to valgrind's four states."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.results.leaks import State

STATES: tuple[State, ...] = ("lost", "indirect", "possible", "reachable")
LOST, INDIRECT, POSSIBLE, REACHABLE = range(len(STATES))

_WIDE = 64  # With this many blocks pending, a step in numpy beats a loop.
_STEP = 1 << 16  # One step takes about this many blocks or pointers, which bounds its memory.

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
            firsts, stops = self.firsts[sources], self.firsts[sources + 1]
            ends = np.cumsum(stops - firsts)
            for low in range(0, int(ends[-1]), _STEP):
                high = min(low + _STEP, int(ends[-1]))
                counts = np.diff(np.clip(ends, low, high), prepend=low)
                edges = np.repeat(stops - ends, counts) + np.arange(low, high)
                yield np.repeat(sources, counts), self.targets[edges]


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
    entries = np.flatnonzero((states == LOST) & (middles != LOST)).astype(np.int32)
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
        self._views = marks.data, graph.firsts.data, graph.targets.data

    def spread(self, targets: Indexes, marks: Marks) -> None:
        self._go_on(self._claim(targets, marks))

    def mark_indirect(self) -> None:
        """Each lost block in turn claims all that it leads to, earlier claimants included."""
        firsts, marks = self._graph.firsts, self._views[0]
        is_parent = (self.marks[: self._count] == LOST) & (firsts[1:] > firsts[:-1])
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
        while len(front):
            if len(front) < _WIDE:
                front = self._step_narrow(front.tolist())
            front = self._step_wide(front)

    def _step_narrow(self, front: list[int]) -> Indexes:
        """Advances one block at a time, until the front is wide or empty."""
        (marks, firsts, targets), count = self._views, self._count
        while 0 < len(front) < _WIDE:
            following: list[int] = []
            for block in front:
                first, stop, mark = firsts[block], firsts[block + 1], marks[block]
                if stop - first > 4 * _WIDE:
                    return np.array([*front, *following], np.int32)  # no harm in a second visit
                for target in targets[first:stop]:
                    if not marks[target]:
                        marks[target] = mark
                        if target < count:
                            following.append(target)
            front = following
        return np.array(front, np.int32)

    def _step_wide(self, front: Indexes) -> Indexes:
        batches = self._graph.pointers_from(front)
        claimed = [self._claim(targets, self.marks[sources]) for sources, targets in batches]
        return np.concatenate([front[:0], *claimed])

    def _claim(self, targets: Indexes, marks: Marks) -> Indexes:
        """Marks the targets that are LOST, and returns those of them that lead further."""
        is_fresh = self.marks[targets] == LOST
        fresh = targets[is_fresh]
        self.marks[fresh] = marks[is_fresh]
        fresh = fresh[fresh < self._count]
        fresh = np.sort(fresh[self._graph.firsts[fresh + 1] > self._graph.firsts[fresh]])
        distinct: Indexes = fresh[np.diff(fresh, prepend=-1) > 0]
        return distinct
