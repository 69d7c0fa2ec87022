"""Takes the blocks of finished images out of the kernel, judges them, and groups them."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.collectors.leaks.allocators import has_allocator, is_glibc
from bpfsee.collectors.leaks.capture import Capture
from bpfsee.heap.scan import STATES, classify
from bpfsee.results.leaks import State
from bpfsee.tracing.collector import Trace
from bpfsee.tracing.images import Image

_STATES: tuple[State, ...] = (*STATES, "unknown")
_MOST_WAITING_BYTES = 256 << 20
_MOST_WAITING_BLOCKS = 100_000
_MOST_WAITING_IMAGES = 200
_PAGE = 4096


class Unfreed(NamedTuple):
    """The blocks of one image that share an origin and a state."""

    pid: int
    exe: str
    real_exe: str
    state: State
    function: int
    stack: int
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
        self._trace = trace
        self._waiting: list[Case] = []
        self._due = 0.0
        self.unfreed: list[Unfreed] = []

    def add(self, case: Case) -> None:
        self._waiting.append(case)

    def settle_if_due(self) -> None:
        waiting = self._waiting
        copied = sum(case.capture.memory.words.nbytes for case in waiting if case.capture)
        if (
            time.monotonic() > self._due
            or copied > _MOST_WAITING_BYTES
            or sum(case.blocks for case in waiting) > _MOST_WAITING_BLOCKS
            or len(waiting) > _MOST_WAITING_IMAGES
        ):
            self.settle(make_room=True)

    def settle(self, make_room: bool) -> None:
        if not self._waiting:
            return
        began = time.monotonic()
        blocks, regions = self._trace.program["blocks"], self._trace.program["regions"]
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
        self._due = time.monotonic() + max(10 * (time.monotonic() - began), 0.5)

    def _judge(
        self,
        case: Case,
        addresses: NDArray[Any],
        blocks: NDArray[Any],
        mapped: tuple[NDArray[Any], NDArray[Any]],
    ) -> NDArray[Any]:
        if case.capture is None:
            return np.full(len(addresses), _STATES.index("unknown"), np.uint8)
        stacks = np.unique(blocks["stack"])
        by_loader = stacks[[self._is_loaders(stack) for stack in stacks.tolist()]]
        return classify(
            case.capture.memory,
            addresses,
            blocks["size"],
            case.capture.threads,
            whole_history=case.has_whole_history,
            allocator_ranges=_allocator_ranges(case.image, case.capture, *mapped),
            loader_blocks=np.isin(blocks["stack"], by_loader),
        )

    def _is_loaders(self, stack: int) -> bool:
        stacks = self._trace.stacks
        assert stacks
        frames, _ = stacks.raw(stack)
        place = stacks.locate(frames[0]) if frames else None
        if place and place[0].is_static_program:
            return any("allocate_tls" in (f.function or "") for f in stacks.frames_at(frames[0]))
        return bool(place and place[0].is_loader and not place[0].has_c_library)

    def _group(self, image: Image, blocks: NDArray[Any], states: NDArray[Any]) -> None:
        columns = [blocks["size"], blocks["stack"], blocks["function"], states]
        order = np.lexsort(columns)
        columns = [column[order] for column in columns]
        is_new = np.any([column[1:] != column[:-1] for column in columns], axis=0)
        firsts = np.flatnonzero(np.append(True, is_new))
        counts = np.diff(np.append(firsts, len(order))).tolist()
        sizes: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for count, size, *origin in zip(
            counts, *(c[firsts].tolist() for c in columns), strict=True
        ):
            sizes.setdefault(tuple(origin), []).append((size, count))
        who = (image.pid, image.exe, image.real_exe)
        for (stack, function, state), pairs in sizes.items():
            amount = sum(count for _, count in pairs), sum(size * count for size, count in pairs)
            self.unfreed.append(Unfreed(*who, _STATES[state], function, stack, *amount, pairs))


def _allocator_ranges(
    image: Image, capture: Capture, starts: NDArray[Any], regions: NDArray[Any]
) -> list[tuple[int, int]]:
    """The scan finds glibc's memory by itself. Other allocators were watched as they mapped."""
    ranges: list[tuple[int, int]] = []
    for index in np.argsort(regions["at_ns"]).tolist():
        start, (end, _, is_allocators) = int(starts[index]), regions[index].item()
        if not start:
            heaps = (m.start for m in capture.memory.mappings if m.path == "[heap]")
            # A static program's first thread has its variables at the start of it.
            start = end if any(m.is_static_program for m in image.modules) else next(heaps, end)
        end += -end % _PAGE
        parts = (part for a, b in ranges for part in ((a, min(b, start)), (max(a, end), b)))
        ranges = [(a, b) for a, b in parts if a < b] + [(start, end)] * is_allocators
    for module, start, _, vaddr in image.code:
        is_library = module.elf.soname and not module.has_c_library
        if is_library and has_allocator(module) and not is_glibc(module):
            variables = (segment for segment in module.elf.segments if segment.writable)
            ranges += [(at := start - vaddr + s.vaddr, at + s.memsz) for s in variables]
    return ranges
