"""Judges the blocks that a process left, and groups them by origin and state."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap.graph import STATES
from bpfsee.analysis.heap.memory import ScanError
from bpfsee.analysis.heap.scan import classify
from bpfsee.analysis.leaks.allocators import is_allocator_library
from bpfsee.analysis.leaks.records import Blocks, Origin, Process, Remains, StackTable
from bpfsee.analysis.leaks.regions import allocator_ranges
from bpfsee.results.gaps import Gaps
from bpfsee.results.leaks import State

_STATES: tuple[State, ...] = (*STATES, "unknown")


class Unfreed(NamedTuple):
    """The blocks of one process that share an origin and a state."""

    pid: int
    exe: str
    real_exe: str
    state: State
    origin: Origin
    blocks: int
    bytes: int
    sizes: list[tuple[int, int]]


def judge(remains: Remains, stacks: StackTable, gaps: Gaps) -> list[Unfreed]:
    if not len(remains.blocks.addresses):
        return []
    return list(_grouped(remains.process, remains.blocks, _states(remains, stacks, gaps)))


def _states(remains: Remains, stacks: StackTable, gaps: Gaps) -> NDArray[Any]:
    process, blocks, capture = remains.process, remains.blocks, remains.capture
    unknown = np.full(len(blocks.addresses), _STATES.index("unknown"), np.uint8)
    if capture is None:
        return unknown
    in_use = _known_in_use(process, blocks, stacks)
    ranges = allocator_ranges(process, capture.memory.mappings, remains.regions, stacks)
    try:
        verdict = classify(
            capture,
            blocks.addresses,
            blocks.sizes,
            whole_history=remains.has_whole_history,
            allocator_ranges=ranges,
            in_use=lambda: [*in_use, *remains.freed_since()],
        )
    except ScanError as error:
        note_unscanned(gaps, process, str(error))
        return unknown
    verdict.add_gaps_to(gaps, process.comm)
    return verdict.states


def note_unscanned(gaps: Gaps, process: Process, reason: str) -> None:
    cause = "processes were not scanned, so their blocks have no verdict"
    gaps.add(cause, f"{reason[0].upper()}{reason[1:]}", name=process.comm)


def _known_in_use(process: Process, blocks: Blocks, stacks: StackTable) -> list[int]:
    is_in_use = np.zeros(len(blocks.addresses), bool)
    if blocks.were_in_use is not None:
        is_in_use |= blocks.were_in_use > 0
    # An allocator's variables are no roots, so they can't vouch for what it allocates for itself.
    if libraries := set(filter(is_allocator_library, process.modules)):
        walked = stacks.walked(np.unique(blocks.stacks).tolist())
        own = [key for key, (places, _) in walked.items() if places and places[0][0] in libraries]
        is_in_use |= np.isin(blocks.stacks, np.array(own, blocks.stacks.dtype))
    return list(blocks.addresses[is_in_use].tolist())


def _grouped(process: Process, blocks: Blocks, states: NDArray[Any]) -> Iterator[Unfreed]:
    columns = [blocks.sizes, blocks.stacks, blocks.functions, states]
    order = np.lexsort(columns)
    columns = [column[order] for column in columns]
    is_new = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    firsts = np.flatnonzero(np.append(True, is_new))
    counts = np.diff(np.append(firsts, len(order))).tolist()
    sizes: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for count, size, *key in zip(counts, *(c[firsts].tolist() for c in columns), strict=True):
        sizes.setdefault(tuple(key), []).append((size, count))
    who = (process.pid, process.exe, process.real_exe)
    for (stack, function, state), pairs in sizes.items():
        amount = sum(count for _, count in pairs), sum(size * count for size, count in pairs)
        yield Unfreed(*who, _STATES[state], Origin(function, stack), *amount, pairs)


def pooled(unfreed: list[Unfreed]) -> list[Unfreed]:
    """Gives all processes the PID 0, so that the sites of those that have gone can't pile up."""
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
