"""The chunks in fast bins and thread caches. They are free, though their headers don't say so."""

import array

import numpy as np

from bpfsee.analysis.heap.glibc.arenas import Arena
from bpfsee.analysis.heap.glibc.chunks import HEADER, MIN_CHUNK, SIZE_BITS
from bpfsee.analysis.heap.memory import Mask, Memory, Numbers

_CACHE_BINS = 64
# A thread cache's chunk size -> where its lists are, and the type of the counts ahead of them.
# Since glibc 2.42 those count the room that is left, of which the total is a setting.
_CACHE_LAYOUTS = {0x250: (64, "u1"), 0x290: (128, "u2"), 0x300: (152, None)}
CACHE_SIZES = tuple(_CACHE_LAYOUTS)


class FreeLists:
    """Show it all chunks first, since the thread caches are among them."""

    def __init__(self, memory: Memory, arenas: list[Arena]) -> None:
        self._memory, self._arenas = memory, arenas
        self._members = array.array("q")
        self.caches: list[int] = []  # the chunks of the thread caches that hold anything

    def take(self, starts: Numbers, sizes: Numbers, are_free: Mask) -> None:
        for size, (offset, count_type) in _CACHE_LAYOUTS.items():
            # A chunk keeps a remainder that is too small to be one itself.
            caches = starts[((sizes == size) | (sizes == size + HEADER)) & ~are_free]
            if not len(caches):
                continue
            heads = self._memory.rows(caches + HEADER + offset, _CACHE_BINS)
            is_likely = heads.any(axis=1) & ((heads >= 0) & (heads % 16 == 0)).all(axis=1)
            if count_type:  # This quickly sifts out ordinary blocks of that size.
                counts = self._memory.rows(caches + HEADER, offset // 8)
                is_likely &= ((counts.view(count_type) > 0) == (heads > 0)).mean(axis=1) > 0.9
            for cache, row in zip(caches[is_likely].tolist(), heads[is_likely], strict=True):
                self._take_cache(cache, row.tolist(), count_type)

    def in_caches(self) -> Numbers:
        return np.sort(np.frombuffer(self._members, np.int64))

    def in_fast_bins(self) -> Numbers:
        members = array.array("q")
        for arena in self._arenas:
            for index, head in enumerate(arena.fast_bins):
                scrambled, plain = (self._follow(head, index, 0, each)[0] for each in (1, 0))
                members.extend(scrambled if len(scrambled) >= len(plain) else plain)
        return np.sort(np.frombuffer(members, np.int64))

    def _take_cache(self, cache: int, heads: list[int], count_type: str | None) -> None:
        """It is a cache if most of its lists are sound. A running thread may be changing some."""
        counts = self._memory.words(cache + HEADER, _CACHE_BINS // 4).view(count_type or "u2")
        sound: list[array.array[int]] = []
        used = [(index, head) for index, head in enumerate(heads) if head]
        for tried, (index, head) in enumerate(used):
            if tried - len(sound) > 2 + len(sound):
                return
            for is_scrambled in (1, 0) if count_type else (1,):
                chunks, has_ended = self._follow(head, index, HEADER, is_scrambled)
                # malloc clears a block's second word, which in the cache holds a key.
                if has_ended and (
                    len(chunks) == counts[index] if count_type else self._memory.word(head + 8)
                ):
                    sound.append(chunks)
                    break
        if 2 * len(sound) > len(used):
            self.caches.append(cache)
            for chunks in sound:
                self._members.extend(chunks)

    def _follow(
        self, link: int, bin_index: int, link_offset: int, is_scrambled: int
    ) -> tuple["array.array[int]", bool]:
        """Returns a list's chunks as far as they are sound, and whether that is to its end.

        Since glibc 2.32, a link is scrambled with its own address.
        """
        chunks, earlier = array.array("q"), 0
        while link:
            chunk = link - link_offset
            head, following = self._memory.array(chunk + 8, 2)
            if chunk == earlier or chunk % 16 or head & SIZE_BITS != MIN_CHUNK + 16 * bin_index:
                break
            chunks.append(chunk)
            if len(chunks).bit_count() == 1:  # A cycle comes back to one of these.
                earlier = chunk
            link = following ^ (chunk + HEADER >> 12) * is_scrambled
        return chunks, not link
