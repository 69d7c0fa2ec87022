"""Takes the blocks of finished images out of the kernel, judges them, and groups them."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap.graph import STATES
from bpfsee.analysis.heap.scan import classify
from bpfsee.engines.probes.collector import Trace
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.leaks.accounts import Origin
from bpfsee.engines.probes.leaks.allocators import has_foreign_allocator, is_allocator_library
from bpfsee.engines.probes.leaks.capture import Capture
from bpfsee.engines.probes.leaks.regions import Regions
from bpfsee.results.leaks import State

_STATES: tuple[State, ...] = (*STATES, "unknown")
_MOST_WAITING_BYTES = 256 << 20
_MOST_WAITING_BLOCKS = 50_000
_MOST_WAITING_IMAGES = 200
_MOST_PAST_SITES = 50_000


class Unfreed(NamedTuple):
    """The blocks of one image that share an origin and a state."""

    pid: int
    exe: str
    real_exe: str
    state: State
    origin: Origin
    blocks: int
    bytes: int
    sizes: list[tuple[int, int]]


@dataclass
class Case:
    image: Image
    blocks: int
    capture: Capture | None = None
    has_whole_history: bool = False
    is_reported: bool = True  # not so after an exec


class Verdicts:
    """Reading the table of blocks costs as much for one image as for many, so cases queue."""

    def __init__(self, trace: Trace) -> None:
        assert trace.stacks
        self._trace, self._stacks = trace, trace.stacks
        self._waiting: list[Case] = []
        self._due = 0.0
        self._pool_at = _MOST_PAST_SITES
        self.regions = Regions(trace)
        self.unfreed: list[Unfreed] = []

    def add(self, case: Case) -> None:
        self._waiting.append(case)

    def is_crowded(self) -> bool:
        waiting = self._waiting
        copied = sum(case.capture.memory.words.nbytes for case in waiting if case.capture)
        return (
            copied > _MOST_WAITING_BYTES
            or sum(case.blocks for case in waiting) > _MOST_WAITING_BLOCKS
            or len(waiting) > _MOST_WAITING_IMAGES
        )

    def settle_if_due(self) -> None:
        if time.monotonic() > self._due or self.is_crowded():
            self.settle(make_room=True)

    def settle(self, make_room: bool) -> None:
        if not self._waiting:
            return
        began = time.monotonic()
        blocks, regions = self._trace.program["blocks"], self.regions.table
        (keys, values), (region_keys, region_values) = blocks.items(), regions.items()
        while self._waiting:
            case = self._waiting.pop()
            is_own, is_own_region = (k["image"] == case.image.number for k in (keys, region_keys))
            if case.is_reported and is_own.any():
                mapped = region_keys["start"][is_own_region], region_values[is_own_region]
                states = self._judge(case, keys["address"][is_own], values[is_own], mapped)
                self._group(case.image, values[is_own], states)
            if make_room:
                blocks.delete_many(keys[is_own])
                regions.delete_many(region_keys[is_own_region])
        if (
            self._trace.target.is_open
            and self._trace.is_running
            and len(self.unfreed) > self._pool_at
        ):
            self.unfreed = _pooled(self.unfreed)
            self._pool_at = 2 * len(self.unfreed) + _MOST_PAST_SITES
        self._due = time.monotonic() + max(10 * (time.monotonic() - began), 0.5)

    def _judge(
        self,
        case: Case,
        addresses: NDArray[Any],
        blocks: NDArray[Any],
        mapped: tuple[NDArray[Any], NDArray[Any]],
    ) -> NDArray[Any]:
        image, capture = case.image, case.capture
        if capture is None:
            return np.full(len(addresses), _STATES.index("unknown"), np.uint8)
        is_whole = case.has_whole_history and not capture.is_reallocating
        is_in_use = blocks["was_in_use"] > 0
        if any(map(is_allocator_library, image.modules)):
            # Its variables are no roots, so they can't vouch for what it allocates for itself.
            is_in_use |= self.regions.are_allocators(self._stacks.innermost(blocks["stack"]))
        states = classify(
            capture.memory,
            addresses,
            blocks["size"],
            capture.threads,
            whole_history=is_whole,
            allocator_ranges=self.regions.allocator_ranges(image, capture.memory.mappings, *mapped),
            other_roots=[*capture.held_by_kernel, *addresses[is_in_use].tolist()],
        )
        if not is_whole and any(map(has_foreign_allocator, image.modules)):
            self._trace.gaps.add(
                "lost blocks may count as reachable, as an allocator's own pointers are roots",
                "A thread was in the middle of realloc."
                if case.has_whole_history
                else "Its memory is known only when it is watched from the program's start.",
                name=image.comm,
                incomplete=False,
            )
        if capture.memory.skipped_bytes and (states != _STATES.index("reachable")).any():
            self._trace.gaps.add(
                "blocks may be held from shared memory that was too large to scan",
                "Of large shared mappings, only the pages that a process has in use are scanned.",
                name=image.comm,
                incomplete=False,
            )
        return states

    def _group(self, image: Image, blocks: NDArray[Any], states: NDArray[Any]) -> None:
        columns = [blocks["size"], blocks["stack"], blocks["function"], states]
        order = np.lexsort(columns)
        columns = [column[order] for column in columns]
        is_new = np.any([column[1:] != column[:-1] for column in columns], axis=0)
        firsts = np.flatnonzero(np.append(True, is_new))
        counts = np.diff(np.append(firsts, len(order))).tolist()
        sizes: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for count, size, *key in zip(counts, *(c[firsts].tolist() for c in columns), strict=True):
            sizes.setdefault(tuple(key), []).append((size, count))
        who = (image.pid, image.exe, image.real_exe)
        for (stack, function, state), pairs in sizes.items():
            amount = sum(count for _, count in pairs), sum(size * count for size, count in pairs)
            origin = Origin(function, stack)
            self.unfreed.append(Unfreed(*who, _STATES[state], origin, *amount, pairs))


def _pooled(unfreed: list[Unfreed]) -> list[Unfreed]:
    """Processes that have gone share the PID 0, so that their sites can't pile up for ever."""
    pools: dict[tuple[str, str, State, Origin], Counter[int]] = {}
    for each in unfreed:
        key = (each.exe, each.real_exe, each.state, each.origin)
        pools.setdefault(key, Counter()).update(dict(each.sizes))
    return [
        Unfreed(
            0, *key, sizes.total(), sum(size * n for size, n in sizes.items()), [*sizes.items()]
        )
        for key, sizes in pools.items()
    ]
