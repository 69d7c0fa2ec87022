"""The memory of allocators whose layout the scan doesn't know. They are watched as they map it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.collectors.leaks.allocators import has_foreign_allocator, is_allocator_library
from bpfsee.heap.memory import PAGE
from bpfsee.heap.snapshot import Range
from bpfsee.targets.mappings import Mapping
from bpfsee.tracing.collector import Trace
from bpfsee.tracing.images import Image


class Regions:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.table = trace.program["regions"]
        self.is_watching = False

    def watch(self, image: Image) -> None:
        """Only on need, since every system call on the machine pays a little for it."""
        program, stacks = self._trace.program, self._trace.stacks
        assert stacks
        for module in filter(has_foreign_allocator, image.modules):
            if is_allocator_library(module):
                program["allocator_modules"].put(stacks.number_of(module), 1)
            if not self.is_watching:
                self.is_watching = True
                program.attach_tracepoint("sys_exit", "on_mapped")


def allocator_ranges(
    image: Image, mappings: Sequence[Mapping], starts: NDArray[Any], regions: NDArray[Any]
) -> list[Range]:
    """From the image's rows in the table of regions."""
    if not any(map(has_foreign_allocator, image.modules)):
        return []
    order = np.argsort(regions["at_ns"])
    starts, regions = starts[order].astype(np.int64), regions[order]
    ends = regions["end"].astype(np.int64) + PAGE - 1 & -PAGE
    # A static program's first thread has its variables at the start of the brk heap.
    is_static = any(module.is_static_program for module in image.modules)
    heaps = [mapping.start for mapping in mappings if mapping.path == "[heap]" and not is_static]
    starts[starts == 0] = heaps[0] if heaps else ends[starts == 0]
    edges = np.unique([starts, ends])
    is_allocators = np.zeros(len(edges), bool)  # from each edge to the next
    for first, stop, owner in zip(
        edges.searchsorted(starts), edges.searchsorted(ends), regions["is_allocators"], strict=True
    ):
        is_allocators[first:stop] = owner  # a later mapping replaces an earlier one
    firsts = np.flatnonzero(is_allocators)
    mapped = zip(edges[firsts].tolist(), edges[firsts + 1].tolist(), strict=True)
    return [*mapped, *_variables(image)]


def _variables(image: Image) -> Iterator[Range]:
    for module, start, _, vaddr in image.code:
        if is_allocator_library(module):
            for segment in module.elf.segments:
                if segment.writable:
                    first = start - vaddr + segment.vaddr
                    yield first, first + segment.memsz
