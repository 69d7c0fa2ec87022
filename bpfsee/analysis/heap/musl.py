"""What in musl's heap is no root: free slots, and the unused ends of known blocks' slots."""

import numpy as np

from bpfsee.analysis.heap.memory import Mask, Memory, Numbers

# A page of `struct meta`, each of which describes one group of equal slots
_METAS_PER_PAGE, _FIRST_META, _META_BYTES = 101, 24, 40
_GROUP, _MASKS, _SHAPE = 16, 24, 32
_UNIT = 16
_PAGE = 4096  # musl counts in these, whatever the kernel's pages are.
_STRIDES = _UNIT * np.array(
    [
        *(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 18, 20, 25, 31, 36, 42, 50, 63, 72, 84, 102, 127),
        *(146, 170, 204, 255, 292, 340, 409, 511, 584, 682, 818, 1023, 1169, 1364, 1637, 2047),
        *(2340, 2730, 3276, 4095, 4680, 5460, 6552, 8191, 0),
    ]
)


def meta_pages(first: int, words: Numbers) -> Numbers:
    """The indexes of the pages in a window that may hold musl's records."""
    return first + np.flatnonzero(words[2 :: _PAGE // 8] == _METAS_PER_PAGE) * (_PAGE // 8)


def unused_ranges(memory: Memory, pages: Numbers, starts: Numbers) -> Numbers:
    """Rows of a start and an end. `starts` are the known blocks, in order."""
    if not len(pages):
        return np.empty((0, 2), np.int64)
    offsets = _FIRST_META + _META_BYTES * np.arange(_METAS_PER_PAGE)
    metas = (memory.address_of(pages)[:, None] + offsets).ravel()
    metas = metas[memory.gather(memory.gather(metas + _GROUP)) == metas]
    groups, masks, shapes = (memory.gather(metas + at) for at in (_GROUP, _MASKS, _SHAPE))
    last_slots, mapped_pages = shapes & 31, shapes >> 12
    strides = np.where(
        (last_slots == 0) & (mapped_pages > 0),
        mapped_pages * _PAGE - _UNIT,
        _STRIDES.take(shapes >> 6 & 63, mode="clip"),
    )
    owners, numbers = np.nonzero(np.arange(32) <= last_slots[:, None])
    firsts = groups[owners] + _UNIT + numbers * strides[owners]
    slots = np.column_stack([firsts, firsts + strides[owners]])
    is_free = (masks | masks >> 32)[owners] >> numbers & 1 == 1
    # A small group lies in a slot of a larger one.
    is_known = _holds_any(slots, starts) & ~_holds_any(slots, np.sort(groups))
    return np.asarray(slots[is_free | is_known])


def _holds_any(slots: Numbers, addresses: Numbers) -> Mask:
    return np.asarray(addresses.searchsorted(slots[:, 0]) < addresses.searchsorted(slots[:, 1]))
