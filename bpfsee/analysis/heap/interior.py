"""Pointers into the middle of a block that valgrind, by default, takes for real references."""

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap.snapshot import Numbers, Snapshot

_STRING_HEADER = 24  # length, capacity and reference count, in the old std::string
_VTABLE_SLOTS_CHECKED = 20


class InteriorPointers:
    def __init__(self, image: Snapshot) -> None:
        self._image = image
        files = [(m.start, m.end) for m in image.mappings if m.inode and m.perms[0] == "r"]
        self._file_bounds = np.array(files, np.uint64).astype(np.int64).ravel()
        self._vtables: dict[int, bool] = {}

    def are_references(
        self, pointers: Numbers, starts: Numbers, sizes: Numbers
    ) -> NDArray[np.bool_]:
        offsets = pointers - starts
        first = self._image.gather(starts)
        capacity = self._image.gather(starts + 8)
        # An element count from new[]. A length in bytes is the case of one-byte elements.
        is_array = (offsets == 8) & (first > 0) & ((sizes - 8) % np.maximum(first, 1) == 0)
        is_string = (offsets == _STRING_HEADER) & (capacity == sizes - _STRING_HEADER - 1)
        is_string &= (first >= 0) & (first <= capacity)
        is_base_class = (pointers % 8 == 0) & self._are_vtables(first)
        inner = self._image.gather(pointers[is_base_class])
        is_base_class[is_base_class] = self._are_vtables(inner)
        accepted: NDArray[np.bool_] = is_array | is_string | is_base_class
        return accepted

    def _are_vtables(self, words: Numbers) -> NDArray[np.bool_]:
        found = (self._file_bounds.searchsorted(words, "right") % 2 == 1) & (words % 8 == 0)
        candidates, places = np.unique(words[found], return_inverse=True)
        for address in candidates.tolist():
            if address not in self._vtables:
                self._vtables[address] = self._is_vtable(address)
        found[found] = np.array([self._vtables[each] for each in candidates.tolist()], bool)[places]
        return np.asarray(found)

    def _is_vtable(self, address: int) -> bool:
        """Whether the first two slots that are set point to a file's code."""
        slots = self._image.array(address, _VTABLE_SLOTS_CHECKED)
        if not any(slots):
            slots = self._image.constants(address, _VTABLE_SLOTS_CHECKED)
        places = [self._image.mapping_at(slot) for slot in [*filter(None, slots), 0, 0][:2]]
        return all(place and place.inode and place.perms[2] == "x" for place in places)
