"""The memory of allocators whose layout the scan doesn't know. They are watched as they map it."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap.memory import PAGE
from bpfsee.analysis.heap.snapshot import Range
from bpfsee.engines.probes.collector import Trace
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.leaks.allocators import has_foreign_allocator, is_allocator_library
from bpfsee.processes.mappings import Mapping

# The functions that map memory for jemalloc, mimalloc and tcmalloc, inside a program.
_MAPPERS = re.compile(r"(?:os|je)_pages_map|unix_mmap|_mi_prim_alloc|SysAllocator::")


class Regions:
    def __init__(self, trace: Trace) -> None:
        assert trace.stacks
        self._program, self._stacks = trace.program, trace.stacks
        self.table = trace.program["regions"]
        self.is_watching = False

    def watch(self, image: Image) -> None:
        """Only on need, since every system call on the machine pays a little for it."""
        if not self.is_watching and any(map(has_foreign_allocator, image.modules)):
            self.is_watching = True
            self._program.attach_tracepoint("sys_exit", "on_mapped")

    def are_allocators(self, frames: NDArray[Any]) -> NDArray[np.bool_]:
        return _select(frames, self._is_allocators)

    def allocator_ranges(
        self, image: Image, mappings: Sequence[Mapping], starts: NDArray[Any], regions: NDArray[Any]
    ) -> list[Range]:
        """From the image's rows in the table."""
        if not any(map(has_foreign_allocator, image.modules)):
            return []
        order = np.argsort(regions["at_ns"])
        starts, regions = starts[order].astype(np.int64), regions[order]
        ends = regions["end"].astype(np.int64) + PAGE - 1 & -PAGE
        # A static program's first thread has its variables at the start of the brk heap.
        is_static = any(module.is_static_program for module in image.modules)
        heaps = [mapping.start for mapping in mappings if mapping.path == "[heap]"]
        starts[starts == 0] = heaps[0] if heaps and not is_static else ends[starts == 0]
        owners = regions["is_in_request"] > 0
        for field in ("frame", "calling_frame"):
            owners[~owners] = _select(regions[field][~owners], self._maps_for_itself)
        edges = np.unique([starts, ends])
        is_allocators = np.zeros(len(edges), bool)  # from each edge to the next
        spans = zip(edges.searchsorted(starts), edges.searchsorted(ends), owners, strict=True)
        for first, stop, owner in spans:
            is_allocators[first:stop] = owner  # a later mapping replaces an earlier one
        firsts = np.flatnonzero(is_allocators)
        mapped = zip(edges[firsts].tolist(), edges[firsts + 1].tolist(), strict=True)
        return [*mapped, *_variables(image)]

    def _is_allocators(self, frame: int) -> bool:
        place = self._stacks.locate(frame)
        return bool(place and is_allocator_library(place[0]))

    def _maps_for_itself(self, frame: int) -> bool:
        place = self._stacks.locate(frame)
        if place is None or not has_foreign_allocator(place[0]):
            return False
        # tcmalloc has an mmap of its own, which the program's calls go through too.
        if is_allocator_library(place[0]) and not place[0].addresses_of("mmap"):
            return True
        return any(_MAPPERS.search(each.function or "") for each in self._stacks.frames_at(frame))


def _select(frames: NDArray[Any], test: Callable[[int], bool]) -> NDArray[np.bool_]:
    return np.isin(frames, np.array([*filter(test, np.unique(frames).tolist())], frames.dtype))


def _variables(image: Image) -> Iterator[Range]:
    for module, start, _, vaddr in image.code:
        if is_allocator_library(module):
            for segment in module.elf.segments:
                if segment.writable:
                    first = start - vaddr + segment.vaddr
                    yield first, first + segment.memsz
