"""Finding glibc's arenas and heaps in a snapshot, by their shape: libc may have no symbols."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bpfsee.analysis.heap.snapshot import Range, Snapshot

# struct malloc_state, measured from its array of bins
_BIN_COUNT = 127
_TOP = -16
_NEXT = 16 * _BIN_COUNT + 16
_SYSTEM_MEM = _NEXT + 24
_END = _SYSTEM_MEM + 16
_BINS_OFFSETS = {112: 10, 24: 0}  # from the arena's start -> the number of fast bins ahead of them

_HEAP_ALIGNMENT = 64 << 20
_MAX_ARENAS = _MAX_HEAPS = 1 << 16


class Heap(NamedTuple):
    start: int
    first_chunk: int
    chunks_end: int  # the top chunk, or the fence of a heap that is full
    end: int


class Arena(NamedTuple):
    state: Range  # its pointers are to chunk headers, which overlap the blocks before them
    fast_bins: list[int]
    heaps: list[Heap]


def find_arenas(image: Snapshot) -> Iterator[Arena]:
    for bins in _main_bins_candidates(image):
        for offset, fast_count in _BINS_OFFSETS.items():
            for arena in _ring(image, bins - offset, offset):
                own_bins = arena + offset
                top = image.word(own_bins + _TOP)
                if own_bins == bins:
                    heaps = _main_heap(image, top, image.word(bins + _SYSTEM_MEM))
                else:
                    heaps = _mapped_heaps(image, arena, own_bins + _END, top)
                fast_bins = image.array(own_bins + _TOP - 8 * fast_count, fast_count)
                yield Arena((arena, own_bins + _END), fast_bins, list(heaps))


def _main_bins_candidates(image: Snapshot) -> Iterator[int]:
    """An empty bin is two pointers to 16 bytes before itself, and the last bin is always empty."""
    data = [(m.start, m.end) for m in image.mappings if m.inode and m.perms == "rw-p"]
    for first, stop in image.index_of(np.array(data, np.int64).reshape(-1, 2)).tolist():
        words = image.words[first:stop]
        indexes = first + np.flatnonzero((words[:-1] == words[1:]) & (words[1:] > 0))
        addresses = image.address_of(indexes)
        empty = set(addresses[image.words[indexes] == addresses - 16].tolist())
        for last in empty:
            bins = last - 16 * (_BIN_COUNT - 1)
            if last + 16 not in empty and all(image.array(bins, 2 * _BIN_COUNT)):
                yield bins


def _ring(image: Snapshot, main: int, bins_offset: int) -> list[int]:
    """All arenas, or none if their list doesn't lead back to `main`."""
    arenas = [main]
    while (following := image.word(arenas[-1] + bins_offset + _NEXT)) != main:
        owner = image.word(following & -_HEAP_ALIGNMENT)
        if not following or owner != following or len(arenas) > _MAX_ARENAS:
            return []
        arenas.append(following)
    return arenas


def _main_heap(image: Snapshot, top: int, system_bytes: int) -> Iterator[Heap]:
    """It needn't fill the brk area: a static program's thread-local storage comes first."""
    end = top + (image.word(top + 8) & -8)
    start = end - system_bytes
    ends = [image.mapping_at(address) for address in (start, top, end - 1)]
    if start <= top < end and all(mapping and mapping.path == "[heap]" for mapping in ends):
        yield Heap(start, start + 15 & -16, top, end)


def _mapped_heaps(image: Snapshot, arena: int, arena_end: int, top: int) -> Iterator[Heap]:
    heap = top & -_HEAP_ALIGNMENT
    header_bytes = arena % _HEAP_ALIGNMENT
    for _ in range(_MAX_HEAPS):
        if not image.mapping_at(heap):
            return
        owner, previous, size = image.array(heap, 3)
        if owner != arena or not 0 < size <= _HEAP_ALIGNMENT:
            return
        first_chunk = (heap + header_bytes if previous else arena_end) + 15 & -16
        end = heap + size
        yield Heap(heap, first_chunk, top if heap < top < end else end - 16, end)
        heap = previous
