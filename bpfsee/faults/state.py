"""The file that the shim shares with bpfsee: a plan goes in, and what happened comes out.

The program can write anything there, or shrink it, so it is read by copy and never mapped.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from ctypes import sizeof
from dataclasses import dataclass
from typing import Any

from bpfsee.faults import layout
from bpfsee.faults.layout import NUMBERS, Option, State
from bpfsee.faults.packing import function_names, write_plan
from bpfsee.faults.plan import FaultPlan, Rule
from bpfsee.processes.selection import ProcessFilter, Roster
from bpfsee.results.common import Gap

MAX_LOG = 4_000_000
_EVENTS_PER_READ = 50_000


@dataclass(frozen=True, slots=True)
class Site:
    """The calls of one function from one stack."""

    id: int
    function: str
    traits: int  # the bits of layout.Trait
    hits: int
    largest: int  # the most bytes that one of them asked for
    interruptible: int = 0  # a call at which a signal handler could cause EINTR, or 0


@dataclass(frozen=True, slots=True)
class RawStack:
    """Where a fault was injected, or where a thread got a fatal signal afterwards."""

    function: str
    errno: str | None
    subject: str | None  # the call's file, if it has a name
    frames: tuple[tuple[str, int], ...]  # each module's path, and the address in it
    signal: int = 0
    pid: int = 0
    tid: int = 0


class SharedState:
    def __init__(self, path: str, flags: int = 0) -> None:
        self._rules: list[Rule] = []
        self._log_capacity = 0
        self._names = layout.FUNCTIONS
        self._fd = os.open(path, os.O_RDWR | flags, 0o600)

    def prepare(self, plan: FaultPlan, processes: ProcessFilter, options: int) -> None:
        """Fills a new file."""
        self._names = function_names(plan)
        os.fchmod(self._fd, 0o666)  # a child may change its user; the folder's name is secret
        self._log_capacity = self._room_for_log() if plan.log else 0
        os.ftruncate(self._fd, sizeof(State) + self._log_capacity * sizeof(layout.Event))
        # A full disk must fail here, and not as SIGBUS in the program.
        used = sizeof(State) if options & Option.SURVEY else State.sites.offset
        os.posix_fallocate(self._fd, 0, used)
        self._rules = write_plan(self._fd, plan, processes, options, self._log_capacity)

    def close(self) -> None:
        os.close(self._fd)

    def end_faults(self) -> None:
        self._raise_flag(layout.Totals.over.offset)

    def end_waiting(self) -> None:
        """Lets a thread go on that still waits for a debugger."""
        os.pwrite(self._fd, b"\0", State.totals.offset + layout.Totals.awaits_debugger.offset)

    def doom(self) -> None:
        """From now on, a process that joins the run kills itself."""
        self._raise_flag(layout.Totals.doomed.offset)

    def totals(self) -> Any:
        return self._records(layout.Totals, State.totals.offset, 1)[0]

    def counts(self) -> dict[str, dict[str, int]]:
        """For each function that was called, how often it met each outcome."""
        numbers = memoryview(self._read(State.counts.offset, State.counts.size)).cast("q")
        shard, width = len(numbers) // NUMBERS["SHARDS"], len(layout.OUTCOMES)
        counts: dict[str, dict[str, int]] = {}
        shards = (numbers[start : start + shard] for start in range(0, len(numbers), shard))
        for place, total in enumerate(map(sum, zip(*shards, strict=True))):
            if total > 0:
                row = counts.setdefault(self.function_name(place // width), {})
                row[layout.OUTCOMES[place % width]] = total
        return counts

    def fired(self) -> list[Rule]:
        records = self._records(layout.Rule, State.rules.offset, len(self._rules))
        return [rule for rule, record in zip(self._rules, records, strict=True) if record.fired]

    def function_name(self, number: int) -> str:
        return self._names[number % len(self._names)]

    def child_signals(self) -> frozenset[int]:
        bits = self.totals().child_signals
        return frozenset(number for number in range(64) if bits >> number & 1)

    def blind_spots(self) -> dict[str, int]:
        counts = zip(layout.BLIND_SPOTS, self.totals().blind_spots, strict=True)
        return {spot: count for spot, count in counts if count}

    def pids(self) -> set[int]:
        size = 4 * min(self.totals().pids, NUMBERS["MAX_PIDS"])
        return {pid for pid in memoryview(self._read(State.pids.offset, size)).cast("i") if pid > 1}

    def starts(self) -> list[tuple[str, bool]]:
        """Programs that faults haven't reached, and whether they reached something those ran."""
        records = self._records(layout.Start, State.starts.offset, NUMBERS["MAX_STARTS"])
        return [(os.fsdecode(each.path), bool(each.passed_on)) for each in records if each.lineage]

    def unsupervised_programs(self) -> set[str]:
        """The executables that were faulted by the shim alone."""
        return {os.fsdecode(each.path) for each in self._programs() if each.unsupervised}

    def mismatch(self, processes: ProcessFilter) -> Gap | None:
        """Says so if `--process` or `--skip-process` chose nothing, and lists what ran."""
        roster = Roster(processes.include, processes.exclude)
        for each in self._programs():
            roster.admits(os.fsdecode(each.path), os.fsdecode(each.started_as))
        return None if self.totals().programs_dropped else roster.mismatch()

    def is_starting(self) -> bool:
        """Whether a process is on its way that the list doesn't have yet."""
        starting = any(not passed_on for _, passed_on in self.starts())
        return starting or bool(self.totals().forks_under_way)

    def sites(self) -> list[Site]:
        """In the order in which they were first reached."""
        count = min(self.totals().sites, NUMBERS["MAX_SITES"])
        return [
            Site(
                each.id,
                self.function_name(each.function),
                each.traits,
                each.hits,
                each.largest,
                each.interruptible,
            )
            for each in self._records(layout.Site, State.sites.offset, count)
            if each.hits
        ]

    def stacks(self) -> list[RawStack]:
        return self._stacks(State.stacks.offset, self.totals().stacks)

    def deaths(self) -> list[RawStack]:
        return self._stacks(State.deaths.offset, self.totals().deaths)

    def events(self) -> Iterator[list[Any]]:
        count = min(self.totals().logged, self._log_capacity)
        for first in range(0, count, _EVENTS_PER_READ):
            offset = sizeof(State) + first * sizeof(layout.Event)
            yield self._records(layout.Event, offset, min(_EVENTS_PER_READ, count - first))

    def events_dropped(self) -> int:
        totals = self.totals()
        return int(max(totals.logged - self._log_capacity, 0) + totals.log_holes)

    def _programs(self) -> list[Any]:
        records = self._records(layout.Program, State.programs.offset, NUMBERS["MAX_PROGRAMS"])
        return [each for each in records if each.key]

    def _stacks(self, offset: int, count: int) -> list[RawStack]:
        return [
            RawStack(
                self.function_name(each.function),
                errno.errorcode.get(each.error),
                _subject(os.fsdecode(each.subject), each.fd),
                tuple(_frames(bytes(each)[layout.Stack.text.offset :])),
                *(each.signal, each.pid, each.tid),
            )
            for each in self._records(layout.Stack, offset, min(count, NUMBERS["MAX_STACKS"]))
            if each.tid
        ]

    def _raise_flag(self, offset: int) -> None:
        with suppress(OSError):  # there was no room for the file, so nothing has run with it
            os.pwrite(self._fd, b"\1", State.totals.offset + offset)

    def _room_for_log(self) -> int:
        space = os.fstatvfs(self._fd)
        return max(min(MAX_LOG, space.f_bavail * space.f_frsize // 2 // sizeof(layout.Event)), 1)

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, offset).ljust(size, b"\0")

    def _records(self, kind: Any, offset: int, count: int) -> list[Any]:
        return list((kind * count).from_buffer_copy(self._read(offset, count * sizeof(kind))))


def _subject(path: str, fd: int) -> str | None:
    if path.startswith("/") and not path.endswith(" (deleted)"):
        return path
    if path.startswith(("pipe:", "socket:")):
        return "a " + path.partition(":")[0]
    return {0: "stdin", 1: "stdout", 2: "stderr"}.get(fd)


def _frames(text: bytes) -> Iterator[tuple[str, int]]:
    for line in filter(None, text.rstrip(b"\0").split(b"\0")):
        address, _, module = line.partition(b" ")
        if 0 < len(address) <= 16 and not address.strip(b"0123456789abcdef"):
            yield os.fsdecode(module), int(address, 16)
