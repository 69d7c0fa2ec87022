"""The verdict on a process's unfreed blocks, from a snapshot of its memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap import chunks, musl
from bpfsee.analysis.heap.graph import (
    ROOT,
    Pointers,
    States,
    judge,
)
from bpfsee.analysis.heap.interior import InteriorPointers
from bpfsee.analysis.heap.snapshot import Numbers, Range, Snapshot
from bpfsee.analysis.heap.stacks import ThreadRoots, dead_stack_ranges, tls_tables

_WORDS_PER_STEP = 1 << 20


def classify(
    image: Snapshot,
    addresses: NDArray[Any],
    sizes: NDArray[Any],
    threads: Sequence[ThreadRoots],
    *,
    whole_history: bool,
    allocator_ranges: Sequence[Range] | None = None,
    other_roots: Sequence[int] = (),
) -> States:
    """For each block, in the order given, an index into graph.STATES.

    `whole_history` says that no block is older than the trace. `allocator_ranges` is the memory
    that an allocator other than glibc's has mapped. `other_roots` are pointers from outside memory.
    """
    states = np.empty(len(addresses), np.uint8)
    if not len(states):
        return states
    order = np.argsort(addresses)
    starts, lengths = addresses[order].astype(np.int64), sizes[order].astype(np.int64)
    unused = list(dead_stack_ranges(image, threads))
    if whole_history:
        unused += allocator_ranges or ()
    no_roots = [
        np.array(unused, np.int64).reshape(-1, 2),
        *chunks.allocator_ranges(image, starts, lengths, whole_history),
        musl.unused_ranges(image, starts),
    ]
    finder = _PointerFinder(image, starts, lengths)
    registers = [value for thread in threads for value in thread.registers]
    held = (*registers, *tls_tables(image, threads), *other_roots)
    roots = np.array([value % 2**64 for value in held], np.uint64)
    pointers = finder.find(roots.view(np.int64), np.concatenate(no_roots))
    states[order] = judge(len(order), pointers)
    return states


class _PointerFinder:
    def __init__(self, image: Snapshot, starts: Numbers, sizes: Numbers) -> None:
        self._image = image
        self._starts = starts
        self._sizes = sizes
        self._interior = InteriorPointers(image)

    def find(self, registers: Numbers, no_roots: Numbers) -> Pointers:
        held = self._resolve(registers, np.full(len(registers), ROOT))
        parts = zip(held, *self._in_memory(no_roots), strict=True)
        return Pointers(*map(np.concatenate, parts))

    def _in_memory(self, no_roots: Numbers) -> Iterator[Pointers]:
        image, starts = self._image, self._starts
        first_words = image.index_of(starts + 7)
        stop_words = image.index_of(starts + self._sizes)
        no_roots = no_roots[no_roots[:, 0] < no_roots[:, 1]]
        opened = np.sort(image.index_of(no_roots[:, 0]), kind="stable")
        closed = np.sort(image.index_of(no_roots[:, 1]), kind="stable")
        lowest, highest = starts[0], starts[-1] + self._sizes[-1]
        for first in range(0, len(image.words), _WORDS_PER_STEP):
            words = image.words[first : first + _WORDS_PER_STEP]
            places = first + np.flatnonzero((words >= lowest) & (words <= highest))
            sources = first_words.searchsorted(places, "right") - 1
            sources[places >= stop_words[sources]] = ROOT
            counts = sources != ROOT
            outside = places[~counts]
            # A word is in no range if as many have closed before it as have opened.
            counts[~counts] = opened.searchsorted(outside, "right") == closed.searchsorted(
                outside, "right"
            )
            yield self._resolve(image.words[places[counts]], sources[counts])

    def _resolve(self, values: Numbers, sources: Numbers) -> Pointers:
        by_value = np.argsort(values)  # searching in order spares the processor's cache
        targets = np.empty(len(values), np.int32)
        targets[by_value] = self._starts.searchsorted(values[by_value], "right") - 1
        starts, sizes = self._starts[targets], self._sizes[targets]
        offsets = values - starts
        hits = (targets >= 0) & ((offsets < sizes) | (offsets == 0)) & (targets != sources)
        is_full = offsets == 0
        unsure = np.flatnonzero(hits & ~is_full)
        if len(unsure):
            is_full[unsure] = self._interior.are_references(
                values[unsure], starts[unsure], sizes[unsure]
            )
        return Pointers(sources[hits].astype(np.int32), targets[hits], is_full[hits])
