"""A copy of what a process has written. Taking it is the only step that needs a pause."""

import bisect
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap.memory import PAGE, ProcessMemory, ScanError, ScanTimeoutError
from bpfsee.processes.mappings import Mapping

# Addresses and words are signed throughout, since numpy mixes uint64 with int into floats.
Numbers = NDArray[np.int64]
Range = tuple[int, int]

_BYTES_PER_READ = 16 << 20
_MOST_SHARED_BYTES = 64 << 20  # that are read though they may not be resident
_MOST_OF_MEMORY = 0.75  # of what is available
_FIXED_ADDRESSES_END = 1 << 31
_DEVICES = ("/dev/", "/sys/", "/proc/", "anon_inode:", "socket:", "/dmabuf:", "[v", "[uprobes")
_SHARED_MEMORY = ("/dev/zero", "/dev/shm/", "/memfd:", "/SYSV", "[anon_shmem:")
_PLAIN_MEMORY = ("/dev/zero", "/dev/shm/", "/dev/hugepages/", "anon_inode:[io_uring]")


class Snapshot:
    """`words` holds the touched ranges end to end. Memory outside them reads as zero."""

    def __init__(self, mappings: list[Mapping], ranges: list[Range], words: Numbers) -> None:
        self.mappings = mappings
        self.words = words
        self.skipped_bytes = 0  # shared memory that was too large to fetch
        self.unrelocated: dict[Mapping, bytes] = {}  # constants, which are no roots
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

    def constants(self, address: int, count: int) -> list[int]:
        """Words that the loader never wrote, as the vtables of a fixed-address program are."""
        mapping = self.mapping_at(address)
        if mapping is None:
            return []
        first = address - mapping.start
        data = self.unrelocated.get(mapping, b"")[first : first + 8 * count]
        return list(np.frombuffer(data, np.int64).tolist())

    def mapping_at(self, address: int) -> Mapping | None:
        index = bisect.bisect_right(self._mapping_starts, address) - 1
        return self.mappings[index] if index >= 0 and address < self.mappings[index].end else None


def room_for(size: int) -> Numbers | None:
    """Memory for a snapshot, to get ahead of a pause: page faults cost more than copying does."""
    if size > _available_memory() * _MOST_OF_MEMORY:
        return None
    room = np.zeros(size // 8, np.int64)
    room[:: PAGE // 8] = 0
    return room


def snapshot(
    memory: ProcessMemory, max_seconds: float = math.inf, room: Numbers | None = None
) -> Snapshot:
    """Raises ScanError if the memory is gone, or takes too long or too much room to copy."""
    deadline = time.monotonic() + max_seconds

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise ScanTimeoutError("copying their memory took over the time allowed.")

    mappings = memory.mappings()
    ranges: list[Range] = []
    shared_room, skipped_bytes = _MOST_SHARED_BYTES, 0
    for mapping in filter(_may_hold_pointers, mappings):
        parts = memory.touched(mapping)
        if mapping.perms[3] == "s":  # what it wrote there needn't be in its page tables now
            stored = list(memory.stored(mapping))
            if _size_of(stored) <= shared_room:
                shared_room, parts = shared_room - _size_of(stored), iter(stored)
            else:
                touched = list(parts)
                skipped_bytes += max(_size_of(stored) - _size_of(touched), 0)
                parts = iter(touched)
        for start, end in parts:
            check_deadline()
            if ranges and ranges[-1][1] == start:
                start = ranges.pop()[0]
            if start < end:
                ranges.append((start, end))
    size = _size_of(ranges)
    if not size:
        raise ScanError(f"the memory of process {memory.pid} is gone.")
    if room is None or room.nbytes < size:
        if size > _BYTES_PER_READ and size > _available_memory() * _MOST_OF_MEMORY:
            raise ScanError(f"there is no room to copy {size >> 20} MB of process {memory.pid}.")
        room = np.zeros(size // 8, np.int64)
    words = room[: size // 8]
    rest = words.data.cast("B")
    for start, length in _pieces(ranges):
        check_deadline()
        memory.read_into(start, rest[:length])
        rest = rest[length:]
    image = Snapshot(mappings, ranges, words)
    image.skipped_bytes = skipped_bytes
    for mapping in filter(_may_hold_vtables, mappings):
        check_deadline()
        image.unrelocated[mapping] = memory.read(mapping.start, mapping.end - mapping.start)
    return image


def _size_of(ranges: list[Range]) -> int:
    return sum(end - start for start, end in ranges)


def _may_hold_pointers(mapping: Mapping) -> bool:
    """Memory may have been written before it was protected, as a static program's RELRO is."""
    if mapping.perms[1] == "w":
        return _is_plain(mapping)
    if mapping.perms[3] == "s":
        return mapping.path.startswith(_SHARED_MEMORY)
    return _is_plain(mapping) and not (mapping.inode and mapping.perms[2] == "x")


def _may_hold_vtables(mapping: Mapping) -> bool:
    """Some linkers put constants with the code, in the file's first segment."""
    is_constant = mapping.perms == "r--p" or (mapping.perms == "r-xp" and not mapping.offset)
    is_fixed = bool(mapping.inode) and mapping.end <= _FIXED_ADDRESSES_END
    return is_constant and is_fixed and _is_plain(mapping)


def _is_plain(mapping: Mapping) -> bool:
    """Not a device's memory, where reading can have effects."""
    return mapping.path.startswith(_PLAIN_MEMORY) or not mapping.path.startswith(_DEVICES)


def _pieces(ranges: list[Range]) -> Iterator[tuple[int, int]]:
    for start, end in ranges:
        for address in range(start, end, _BYTES_PER_READ):
            yield address, min(end - address, _BYTES_PER_READ)


def _available_memory() -> int:
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10
