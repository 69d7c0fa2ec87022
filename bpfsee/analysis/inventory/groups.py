"""Adds up judged blocks by state, type and size, and by holder."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap.graph import INDIRECT, REACHABLE, Marks
from bpfsee.analysis.heap.memory import Memory
from bpfsee.analysis.heap.pointers import Blocks
from bpfsee.results.heap import Group, GroupState, HeapResult, Holder

BLOCKS_PER_STEP = 1 << 16

_STATES: tuple[GroupState, ...] = ("lost", "indirect", "possible", "reachable")
_GROUPS_WITH_CONTENTS = 40  # of the lost ones, and again of the others
_SHOWN_BLOCKS, _SHOWN_BYTES, _SHOWN_RAW = 3, 48, 24


class Judged(NamedTuple):
    blocks: Blocks
    marks: Marks  # a state, or a holder's mark
    types: NDArray[np.uint16]
    type_names: Sequence[str | None]
    holder_names: Mapping[int, str]


def add_groups(result: HeapResult, judged: Judged, has_all_roots: bool) -> None:
    by_group: dict[tuple[GroupState, int, int], Counter[int]] = {}
    for mark, type_, size, count in _counts(judged):
        state = _STATES[min(mark, REACHABLE)] if has_all_roots or mark > INDIRECT else "unknown"
        by_group.setdefault((state, type_, size), Counter())[mark] += count
    holders: dict[int, Holder] = {}
    for (state, type_, size), marks in by_group.items():
        count, [(main_mark, _)] = marks.total(), marks.most_common(1)
        result.groups.append(
            Group(
                state=state,
                type=judged.type_names[type_],
                size=size,
                blocks=count,
                bytes=count * size,
                holder=judged.holder_names.get(main_mark),
            )
        )
        total = getattr(result.totals, state)
        total.blocks += count
        total.bytes += count * size
        for mark in marks.keys() & judged.holder_names.keys():
            holder = holders.setdefault(mark, Holder(judged.holder_names[mark], 0, 0))
            holder.blocks += marks[mark]
            holder.bytes += marks[mark] * size
    result.groups.sort(key=lambda group: (-group.bytes, group.state, group.size, group.type or ""))
    result.holders = sorted(holders.values(), key=lambda holder: (-holder.bytes, holder.name))


def add_contents(result: HeapResult, judged: Judged, memory: Memory) -> None:
    """Shows how a few blocks of the largest groups begin, in hexadecimal unless they are text."""
    states = np.minimum(judged.marks, REACHABLE)
    lost = [group for group in result.groups if group.state not in _STATES[INDIRECT + 1 :]]
    others = [group for group in result.groups if group.state in _STATES[INDIRECT + 1 :]]
    for group in lost[:_GROUPS_WITH_CONTENTS] + others[:_GROUPS_WITH_CONTENTS]:
        is_member = (
            states <= INDIRECT if group.state == "unknown" else states == _STATES.index(group.state)
        )
        is_member &= judged.blocks.sizes == group.size
        is_member &= judged.types == judged.type_names.index(group.type)
        members = np.flatnonzero(is_member)
        for start in judged.blocks.starts[members[:: -(-len(members) // _SHOWN_BLOCKS)]].tolist():
            data = memory.words(start, min(group.size, _SHOWN_BYTES) // 8).tobytes()
            text = data.partition(b"\0")[0].decode("latin-1").encode("unicode_escape").decode()
            group.contents.append(text if group.type == "text" else data[:_SHOWN_RAW].hex(" ", -8))


def _counts(judged: Judged) -> Iterator[tuple[int, int, int, int]]:
    """Rows of a mark, a type, a size and how many blocks have those. They may repeat."""
    for first in range(0, len(judged.marks), BLOCKS_PER_STEP):
        step = slice(first, first + BLOCKS_PER_STEP)
        sizes, _ = np.unique(judged.blocks.sizes[step], return_counts=True)
        keys = sizes.searchsorted(judged.blocks.sizes[step]) << 32
        keys |= judged.marks[step].astype(np.int64) << 16 | judged.types[step]
        keys, counts = np.unique(keys, return_counts=True)
        columns = keys >> 16 & 0xFFFF, keys & 0xFFFF, sizes[keys >> 32], counts
        yield from zip(*(column.tolist() for column in columns), strict=True)
