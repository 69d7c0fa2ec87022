"""From who points to whom, to valgrind's four states."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.results.leaks import State

STATES: tuple[State, ...] = ("lost", "indirect", "possible", "reachable")
LOST, INDIRECT, POSSIBLE, REACHABLE = range(len(STATES))
ROOT = -1

_WIDE = 256  # pending blocks at which a step in numpy beats a loop

Indexes = NDArray[np.int32]
States = NDArray[np.uint8]


class Pointers(NamedTuple):
    sources: Indexes  # ROOT or a block; blocks ascend, whatever ROOTs are between them
    targets: Indexes
    is_full: NDArray[np.bool_]  # to the block's start, or as good as that


def judge(count: int, pointers: Pointers) -> States:
    """Blocks are numbered by address."""
    sources, targets, is_full = pointers
    states = np.full(count, LOST, np.uint8)
    from_root = sources == ROOT
    full = is_full & ~from_root
    _Graph(states, sources[full], targets[full]).spread(targets[is_full & from_root], REACHABLE)

    open_ended = states[targets] == LOST
    sources, targets, from_root = sources[open_ended], targets[open_ended], from_root[open_ended]
    if len(sources):
        is_entry = from_root | (states[sources] == REACHABLE)
        graph = _Graph(states, sources[~is_entry], targets[~is_entry])
        graph.spread(targets[is_entry], POSSIBLE)
        graph.mark_indirect()
    return states


class _Graph:
    """Floods blocks that are still LOST: in numpy while the front is wide, else one by one."""

    def __init__(self, states: States, sources: Indexes, targets: Indexes) -> None:
        self._states = states
        self._targets = targets
        self._firsts = np.append(0, np.cumsum(np.bincount(sources, minlength=len(states))))
        self._views = states.data, self._firsts.data, targets.data

    def spread(self, entries: Indexes, state: int) -> None:
        self._flood(self._step_wide(self._claim(entries, state), state), state)

    def mark_indirect(self) -> None:
        """Each lost block in turn claims all that it leads to, earlier claimants included."""
        states = self._views[0]
        for leader in np.flatnonzero((self._states == LOST) & (np.diff(self._firsts) > 0)).data:
            if states[leader] == LOST:
                states[leader] = INDIRECT  # so that a cycle doesn't claim its own leader
                self._flood([leader], INDIRECT)
                states[leader] = LOST

    def _flood(self, claimed: list[int], state: int) -> None:
        states, firsts, targets = self._views
        pending = deque(claimed)  # breadth first, so that a tree's front gets wide
        while pending:
            block = pending.popleft()
            first, stop = firsts[block], firsts[block + 1]
            if stop - first > _WIDE or len(pending) > _WIDE:
                pending = deque(self._step_wide(np.array([block, *pending], np.int32), state))
                continue
            for target in targets[first:stop]:
                if states[target] == LOST:
                    states[target] = state
                    pending.append(target)

    def _step_wide(self, front: Indexes, state: int) -> list[int]:
        """Advance until the front is narrow, and return it."""
        while True:
            firsts = self._firsts[front]
            counts = self._firsts[front + 1] - firsts
            edges = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
            edges += np.arange(len(edges))
            front = self._claim(self._targets[edges], state)
            if len(front) < _WIDE // 4:
                return list(front.tolist())

    def _claim(self, blocks: Indexes, state: int) -> Indexes:
        fresh = np.sort(blocks[self._states[blocks] == LOST])
        self._states[fresh] = state
        distinct: Indexes = fresh[np.diff(fresh, prepend=-1) > 0]
        return distinct
