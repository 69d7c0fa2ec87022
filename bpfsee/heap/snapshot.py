"""A copy of what a process has written. Taking it is the only step that needs a pause."""

import bisect
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bpfsee.heap.memory import ProcessMemory, ScanError
from bpfsee.targets.mappings import Mapping

# Addresses and words are signed throughout, since numpy mixes uint64 with int into floats.
Numbers = NDArray[np.int64]
Range = tuple[int, int]

_BYTES_PER_READ = 16 << 20
_DEVICES = ("/dev/", "/sys/", "/proc/", "anon_inode:", "socket:", "/dmabuf:", "[v", "[uprobes")
_PLAIN_MEMORY = ("/dev/zero", "/dev/shm/", "/dev/hugepages/", "anon_inode:[io_uring]")


class Snapshot:
    """`words` holds the touched ranges end to end. Memory outside them reads as zero."""

    def __init__(
        self, memory: ProcessMemory, mappings: list[Mapping], ranges: list[Range], words: Numbers
    ) -> None:
        self.memory = memory
        self.mappings = mappings
        self.words = words
        self._mapping_starts = [mapping.start for mapping in mappings]
        self._starts, self._ends = np.array([(0, 0), *ranges], np.int64).T.copy()
        self._firsts = np.append(0, np.cumsum((self._ends - self._starts) >> 3))[:-1]
        self._scalars = [array.tolist() for array in (self._starts, self._ends, self._firsts)]
        self._view = words.data

    def index_of(self, addresses: Numbers) -> Numbers:
        """How many words lie below each address."""
        run = np.maximum(self._starts.searchsorted(addresses, "right") - 1, 0)
        inside = np.clip(addresses, 0, self._ends[run]) - self._starts[run]
        return np.asarray(self._firsts[run] + (inside >> 3))

    def address_of(self, indexes: Numbers) -> Numbers:
        run = self._firsts.searchsorted(indexes, "right") - 1
        return np.asarray(self._starts[run] + ((indexes - self._firsts[run]) << 3))

    def gather(self, addresses: Numbers) -> Numbers:
        run = np.maximum(self._starts.searchsorted(addresses, "right") - 1, 0)
        held = (addresses >= 0) & (addresses < self._ends[run])
        indexes = self._firsts[run] + ((addresses - self._starts[run]) >> 3)
        return np.asarray(self.words.take(indexes, mode="clip") * held)

    def word(self, address: int) -> int:
        starts, ends, firsts = self._scalars
        run = bisect.bisect_right(starts, address) - 1
        if run < 0 or address >= ends[run]:
            return 0
        return int(self._view[firsts[run] + (address - starts[run] >> 3)])

    def array(self, address: int, count: int) -> list[int]:
        return list(self.gather(address + 8 * np.arange(count)).tolist())

    def mapping_at(self, address: int) -> Mapping | None:
        index = bisect.bisect_right(self._mapping_starts, address) - 1
        return self.mappings[index] if index >= 0 and address < self.mappings[index].end else None


def snapshot(memory: ProcessMemory, max_seconds: float = math.inf) -> Snapshot:
    """Raises ScanError if the memory is gone, or takes too long or too much room to copy."""
    deadline = time.monotonic() + max_seconds

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise ScanError(f"copying process {memory.pid} took over {max_seconds:g} s.")

    mappings = memory.mappings()
    ranges: list[Range] = []
    for mapping in filter(_may_hold_pointers, mappings):
        for start, end in memory.touched(mapping):
            check_deadline()
            if ranges and ranges[-1][1] == start:
                start = ranges.pop()[0]
            if start < end:
                ranges.append((start, end))
    size = sum(end - start for start, end in ranges)
    if not size:
        raise ScanError(f"the memory of process {memory.pid} is gone.")
    if size > _BYTES_PER_READ and size > _available_memory() * 0.75:
        raise ScanError(f"there is no room to copy the {size >> 20} MB of process {memory.pid}.")
    words = np.zeros(size // 8, np.int64)
    rest = words.data.cast("B")
    for start, length in _pieces(ranges):
        check_deadline()
        memory.read_into(start, rest[:length])
        rest = rest[length:]
    return Snapshot(memory, mappings, ranges, words)


def _may_hold_pointers(mapping: Mapping) -> bool:
    """Private read-only memory counts if it was written first, as a static program's RELRO is."""
    return (mapping.perms[1] == "w" or mapping.perms == "r--p") and is_plain(mapping)


def is_plain(mapping: Mapping) -> bool:
    """Not a device's memory, where reading can have effects."""
    return mapping.path.startswith(_PLAIN_MEMORY) or not mapping.path.startswith(_DEVICES)


def _pieces(ranges: list[Range]) -> Iterator[tuple[int, int]]:
    for start, end in ranges:
        for address in range(start, end, _BYTES_PER_READ):
            yield address, min(end - address, _BYTES_PER_READ)


def _available_memory() -> int:
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10
