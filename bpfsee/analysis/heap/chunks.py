"""What in glibc's heaps is no root: malloc's own records, and chunks that are surely free.

A chunk that we never saw allocated stays a root unless it is shown to be free. It may be older
than the trace, or a paused thread may be in the middle of reallocating it.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap.arenas import Arena, Heap, find_arenas
from bpfsee.analysis.heap.snapshot import Numbers, Snapshot

_HEADER = 16  # the previous chunk's last word, then the size and flags
_MIN_CHUNK = 32
_PREVIOUS_IN_USE = 1
_TCACHE_BINS = 64
_TCACHE_LAYOUTS = {0x290: 128, 0x300: 152}  # a thread cache's chunk size -> where its lists are
_FEW_WALKS = 64


def allocator_ranges(
    image: Snapshot, starts: Numbers, sizes: Numbers, whole_history: bool
) -> Iterator[Numbers]:
    """Arrays of (start, end) rows. `starts` and `sizes` are the known blocks, by address."""
    arenas = list(find_arenas(image))
    heaps = sorted(heap for arena in arenas for heap in arena.heaps)
    yield np.array([arena.state for arena in arenas], np.int64).reshape(-1, 2)
    if not heaps:
        return
    yield np.array([(heap.start, heap.first_chunk) for heap in heaps])
    yield np.array([(heap.chunks_end + 8, heap.end) for heap in heaps])
    slack, gaps = zip(*(_split(image, heap, starts, sizes) for heap in heaps), strict=True)
    yield from slack
    chunks = _walk(image, *np.concatenate(gaps).T)
    chunk_sizes = image.gather(chunks + 8) & -8
    is_free = image.gather(chunks + chunk_sizes + 8) & _PREVIOUS_IN_USE == 0
    if whole_history:
        is_free |= _looks_cached(image, chunks, heaps)
    else:
        held = chunks[~is_free], chunk_sizes[~is_free]
        is_free |= np.isin(chunks, [*_in_fast_bins(image, arenas), *_in_tcaches(image, *held)])
    yield np.column_stack([chunks + 8, chunks + chunk_sizes + 8])[is_free]


def _split(image: Snapshot, heap: Heap, starts: Numbers, sizes: Numbers) -> tuple[Numbers, Numbers]:
    """The unused ends of the known blocks' chunks, and the gaps between those chunks."""
    inside = slice(*starts.searchsorted([heap.first_chunk, heap.chunks_end]))
    chunks = starts[inside] - _HEADER
    block_ends = starts[inside] + sizes[inside]
    ends = chunks + (image.gather(chunks + 8) & -8)
    gaps = np.column_stack([np.append(heap.first_chunk, ends), np.append(chunks, heap.chunks_end)])
    is_sound = (block_ends <= ends + 8) & (ends <= gaps[1:, 1])
    slack = np.column_stack([block_ends, ends + 8])[is_sound & (block_ends <= ends)]
    return slack, gaps[np.append(True, is_sound) & (gaps[:, 0] < gaps[:, 1])]


def _walk(image: Snapshot, positions: Numbers, ends: Numbers) -> Numbers:
    """The chunks in gaps. A gap yields none unless they lead to its end, or to a fence.

    malloc puts a fence where a heap is full, and ahead of memory that others took with sbrk.
    """
    gaps = np.arange(len(positions))
    stops = positions.copy()
    found = [(positions[:0], gaps[:0])]
    while len(gaps) > _FEW_WALKS:
        sizes = image.gather(positions + 8) & -8
        fits = (sizes >= _MIN_CHUNK) & (sizes <= ends[gaps] - positions)
        gaps, positions = gaps[fits], positions[fits]
        found.append((positions, gaps))
        stops[gaps] = positions = positions + sizes[fits]
    for gap, position in zip(gaps.tolist(), positions.tolist(), strict=True):
        chunks, end = [], int(ends[gap])
        while _MIN_CHUNK <= (size := image.word(position + 8) & -8) <= end - position:
            chunks.append(position)
            position += size
        stops[gap] = position
        found.append((np.array(chunks, np.int64), np.full(len(chunks), gap)))
    fences = [image.gather(stops + offset) & -8 == _HEADER for offset in (8, _HEADER + 8)]
    is_filled = (ends - stops <= _HEADER) | fences[0] & fences[1]
    all_chunks, owners = map(np.concatenate, zip(*found, strict=True))
    return np.sort(all_chunks[is_filled[owners]])


def _looks_cached(image: Snapshot, chunks: Numbers, heaps: list[Heap]) -> NDArray[np.bool_]:
    """Whether a chunk starts with a scrambled link, as those in fast bins and thread caches do.

    So does an older block that never set its first word, so this needs the whole history.
    """
    links = image.gather(chunks + _HEADER) ^ (chunks + _HEADER) >> 12
    bounds = np.array([(heap.start, heap.end) for heap in heaps]).ravel()
    in_a_heap = bounds.searchsorted(links, "right") % 2 == 1
    looks_cached: NDArray[np.bool_] = (links == 0) | in_a_heap & (links % 16 == 0)
    return looks_cached


def _in_fast_bins(image: Snapshot, arenas: list[Arena]) -> Iterator[int]:
    for arena in arenas:
        for index, head in enumerate(arena.fast_bins):
            yield from _free_list(image, head, index, 0) or ()


def _in_tcaches(image: Snapshot, chunks: Numbers, sizes: Numbers) -> Iterator[int]:
    """A chunk counts as a thread's cache only if all its lists are sound and bear one key."""
    bin_sizes = _MIN_CHUNK + 16 * np.arange(_TCACHE_BINS)
    for size, offset in _TCACHE_LAYOUTS.items():
        caches = chunks[sizes == size] + _HEADER + offset
        for index in range(_TCACHE_BINS):  # quickly sifts out ordinary blocks of that size
            entries = image.gather(caches + 8 * index)
            caches = caches[(entries == 0) | (image.gather(entries - 8) & -8 == bin_sizes[index])]
        for cache in caches.tolist():
            heads = enumerate(image.array(cache, _TCACHE_BINS))
            lists = [_free_list(image, head, index, _HEADER) for index, head in heads if head]
            members = [chunk for each in lists for chunk in each or ()]
            keys = {image.word(chunk + _HEADER + 8) for chunk in members}
            if all(lists) and len(keys) == 1 and keys != {0}:
                yield from members


def _free_list(image: Snapshot, link: int, bin_index: int, link_offset: int) -> set[int] | None:
    """The chunks of a singly linked bin, or None if it isn't one."""
    chunks: set[int] = set()
    while link:
        chunk = link - link_offset
        if chunk in chunks or image.word(chunk + 8) & -8 != _MIN_CHUNK + 16 * bin_index:
            return None
        chunks.add(chunk)
        link = image.word(chunk + _HEADER) ^ (chunk + _HEADER) >> 12
    return chunks
