"""Finds the memory of allocators whose layout the scan doesn't know, by who mapped it."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from bpfsee.analysis.heap.memory import PAGE, Range
from bpfsee.analysis.leaks.allocators import has_foreign_allocator, is_allocator_library
from bpfsee.analysis.leaks.records import Process, Region, StackTable
from bpfsee.binaries.address_space import Place
from bpfsee.binaries.modules import Module
from bpfsee.processes.mappings import Mapping

# The functions that map memory for jemalloc, mimalloc and tcmalloc, inside a program.
_MAPPERS = re.compile(r"(?:os|je)_pages_map|unix_mmap|_mi_prim_alloc|SysAllocator::")


def allocator_ranges(
    process: Process, mappings: Sequence[Mapping], regions: Sequence[Region], stacks: StackTable
) -> list[Range] | None:
    if not any(map(has_foreign_allocator, process.modules)):
        return None
    # A static program's first thread has its variables at the start of the brk heap.
    is_static = any(module.is_static_program for module in process.modules)
    heaps = [mapping.start for mapping in mappings if mapping.path == "[heap]" and not is_static]
    ends = [region.end + PAGE - 1 & -PAGE for region in regions]
    starts = [each.start or (*heaps, end)[0] for each, end in zip(regions, ends, strict=True)]
    # An allocator's constructor and its own threads map memory too, through libc or directly.
    by_allocator = {
        key
        for key, stack in stacks.walked({region.stack for region in regions}).items()
        if any(_maps_for_itself(place, stacks) for place in stack.places[:2])
    }
    edges = np.unique([starts, ends])
    is_allocators = np.zeros(len(edges), bool)  # from each edge to the next
    spans = zip(edges.searchsorted(starts), edges.searchsorted(ends), regions, strict=True)
    for first, stop, region in spans:  # a later mapping replaces an earlier one
        is_allocators[first:stop] = region.is_in_request or region.stack in by_allocator
    firsts = np.flatnonzero(is_allocators)
    mapped = zip(edges[firsts].tolist(), edges[firsts + 1].tolist(), strict=True)
    return [*mapped, *_variables(process)]


def _maps_for_itself(place: Place, stacks: StackTable) -> bool:
    module = place[0]
    if not isinstance(module, Module) or not has_foreign_allocator(module):
        return False
    # tcmalloc has an mmap of its own, which the program's calls go through too.
    if is_allocator_library(module) and not module.addresses_of("mmap"):
        return True
    return any(_MAPPERS.search(frame.function or "") for frame in stacks.namer.frames_at(place))


def _variables(process: Process) -> Iterator[Range]:
    for module, start, _, vaddr in process.code:
        if is_allocator_library(module):
            for segment in module.elf.segments:
                if segment.writable:
                    first = start - vaddr + segment.vaddr
                    yield first, first + segment.memsz
