"""Takes what a process has left: its memory, its blocks, and its other resources."""

import contextlib
import os
import time

import numpy as np

from bpfsee.analysis.heap.capture import Capture, capture_held, capture_running
from bpfsee.analysis.heap.memory import ScanError
from bpfsee.analysis.heap.process import ProcessMemory
from bpfsee.analysis.heap.threads import ThreadRoots
from bpfsee.analysis.leaks.records import Blocks, Descriptor, Region, Remains
from bpfsee.engines.preload.arena import Arena
from bpfsee.engines.preload.images import Image
from bpfsee.engines.preload.leaks.account import Account, LiveBlocks
from bpfsee.engines.preload.leaks.origins import Origins
from bpfsee.engines.preload.leaks.settings import LAYOUTS, NUMBERS
from bpfsee.processes import procfs

_LONGEST_EXIT_PAUSE_SECONDS = 30
_LONGEST_REST_SECONDS = 0.2  # for other threads to come out of the allocator
_THREAD_RECORD_BYTES = 1024  # glibc keeps a thread's ID within so many


def capture_ending(arena: Arena, image: Image, account: Account) -> Capture:
    """For a process that waits at its end. Its other threads wait at their next allocation."""
    last = arena.record(LAYOUTS.structs["thread_roots"], image.record.last)
    registers = list(filter(None, last.registers))
    tids = procfs.threads(image.pid)
    tid = _outer_tid(tids, last.tid) if image.record.is_nested else last.tid
    roots = ThreadRoots(last.sp, registers, last.thread_pointer, bool(last.is_interrupted), tid)
    if tids == [tid]:
        return capture_held(image.pid, [roots])
    others = [lane for lane in account.lanes() if lane.thread_pointer != last.thread_pointer]
    deadline = time.monotonic() + _LONGEST_REST_SECONDS
    while any(lane.open_call for lane in others) and time.monotonic() < deadline:
        time.sleep(0.0005)
    return capture_running(image.pid, _LONGEST_EXIT_PAUSE_SECONDS, held={tid: roots})


def _outer_tid(tids: list[int], inner: int) -> int:
    return next((tid for tid in tids if procfs.inner_id(tid) == inner), 0)


class Inventory:
    """What an image has. Make it while the process is still there, if it is."""

    def __init__(self, image: Image, account: Account, is_present: bool) -> None:
        self._image, self._account = image, account
        self._descriptors = [
            (number, stack, _link(image.pid, number) if is_present else None)
            for number, stack in account.descriptors().items()
        ]
        self._ended_threads = _ended_threads(image.pid, account) if is_present else []

    def remains(self, blocks: LiveBlocks, origins: Origins) -> Remains:
        image, regions = self._image, self._account.regions()
        columns = origins.columns(image, blocks.origins)
        remains = Remains(image, Blocks(blocks.addresses, blocks.sizes, *columns))
        if len(regions):
            is_mapped = regions["kind"] == NUMBERS["REGION_MAPPED"]
            stacks, is_in_request = (
                origins.stacks(image, regions["stack"]),
                regions["is_in_request"],
            )
            fields = (regions["start"], regions["end"], stacks, is_in_request > 0, is_mapped)
            remains.regions = list(map(Region, *(field.tolist() for field in fields)))
        if still_open := [each for each in self._descriptors if each[2] != ""]:
            numbers, stack_numbers, names = zip(*still_open, strict=True)
            keys = origins.stacks(image, stack_numbers).tolist()
            remains.descriptors = list(map(Descriptor, numbers, keys, names))
        if self._ended_threads:
            remains.unjoined_threads = origins.stacks(image, self._ended_threads).tolist()
        return remains


def _link(pid: int, number: int) -> str | None:
    """Returns "" if the descriptor is closed, and None if its name can't be read."""
    try:
        return os.readlink(f"/proc/{procfs.live_thread(pid) or pid}/fd/{number}")
    except FileNotFoundError:
        return ""
    except OSError:
        return None


def _ended_threads(pid: int, account: Account) -> list[int]:
    """Returns the stack that created each unjoined thread that has ended.

    The kernel clears the ID in a thread's record as the thread ends.
    """
    entries = account.unjoined_threads()
    if not len(entries):
        return []
    tids = set(map(procfs.inner_id, procfs.threads(pid))) - {0}
    ended = []
    with contextlib.suppress(ScanError), ProcessMemory(pid) as memory:
        for handle, stack, count in entries.tolist():
            record = memory.read(handle, _THREAD_RECORD_BYTES)
            is_running = tids & set(np.frombuffer(record, np.int32, len(record) // 4).tolist())
            ended += [stack] * (count - bool(is_running))
    return ended
