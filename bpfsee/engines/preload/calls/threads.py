"""What the sampler sees of one process: which threads run, and the calls that they are in."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

from bpfsee.engines.preload.arena import UNIT, Arena
from bpfsee.engines.preload.calls.plan import LAYOUTS, NUMBERS
from bpfsee.processes import procfs

_GONE = b"X"


class Call(NamedTuple):
    row: int  # its reference
    is_timed: bool  # by the clock too


class Thread:
    def __init__(self, pid: int, tid: int) -> None:
        self._stat, self._schedule = (_open(pid, tid, name) for name in ("stat", "schedstat"))
        self._queued_ns = 0
        self.newly_queued_ns()
        # The latest samples that found it ready to run, for as long as its calls were the same.
        self.ready_in: list[Call] = []
        self.ready_ns = 0
        self.unplaced_ns = 0  # of waits for a CPU that no sample fell in

    def state(self) -> bytes:
        """The letter that ps shows. R includes waiting for a CPU."""
        return _read(self._stat).rpartition(b") ")[2][:1] or _GONE

    def newly_queued_ns(self) -> int:
        """The kernel adds a wait for a CPU when that wait ends."""
        before, fields = self._queued_ns, _read(self._schedule).split()
        self._queued_ns = int(fields[1]) if fields else before
        return self._queued_ns - before

    def close(self) -> None:
        for fd in filter(None, (self._stat, self._schedule)):
            os.close(fd)


def _open(pid: int, tid: int, name: str) -> int | None:
    with suppress(OSError):
        return os.open(f"/proc/{pid}/task/{tid}/{name}", os.O_RDONLY)
    return None


def _read(fd: int | None) -> bytes:
    try:
        return os.pread(fd, 64, 0) if fd else b""
    except OSError:
        return b""


class Process:
    """One image's threads. A thread that has made no call has no record, but its time counts."""

    def __init__(self, reference: int, image: Any, pid: int) -> None:
        self.reference, self._image, self._pid = reference, image, pid
        self._records: dict[int, Any] = {}  # each `struct thread`, by its reference
        self._threads: dict[int, Thread] = {}  # by the ID that the thread itself knows

    def list_threads(self) -> bool:
        """Returns whether there are any."""
        is_nested = self._image.is_nested
        known = {
            procfs.inner_id(tid) if is_nested else tid: tid for tid in procfs.threads(self._pid)
        }
        for inner, thread in list(self._threads.items()):
            if inner not in known or thread.state() == _GONE:
                self._threads.pop(inner).close()
        for inner, tid in known.items():
            if inner not in self._threads:
                self._threads[inner] = Thread(self._pid, tid)
        return bool(known)

    def look(self, arena: Arena) -> list[tuple[Thread, list[Call]]]:
        """Returns each thread with its calls, outermost first."""
        newest = self._image.recorder
        while newest and newest not in self._records:
            self._records[newest] = arena.record(LAYOUTS.structs["thread"], newest)
            newest = self._records[newest].previous
        calls = {record.tid: _calls_in(record) for record in self._records.values()}
        for tid in () if self._image.is_nested else calls.keys() - self._threads.keys():
            self._threads[tid] = Thread(self._pid, tid)
        return [(thread, calls.get(tid, [])) for tid, thread in self._threads.items()]

    def close(self) -> None:
        for thread in self._threads.values():
            thread.close()


def _calls_in(thread: Any) -> list[Call]:
    quick_row, latest_slot, count = thread.quick_row, thread.latest_slot, thread.open_count
    calls = [
        Call(call.row, bool(call.began_ns))
        for call in thread.open[: min(count, NUMBERS["MAX_OPEN_CALLS"])]
        if call.return_slot > latest_slot  # Otherwise longjmp or an exception has left it.
    ]
    return [*calls, Call((quick_row - thread.arena) // UNIT, False)] if quick_row else calls
