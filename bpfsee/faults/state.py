"""Writes a plan into the shim's shared file, and reads back what happened.

The program can write anything there, or shrink it, so it is read by copy and never mapped.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from ctypes import Structure, c_uint64, sizeof
from dataclasses import dataclass
from typing import TypeVar

from bpfsee.errors import UsageError
from bpfsee.faults import catalog, layout
from bpfsee.faults.layout import Option, State, Trait
from bpfsee.faults.plan import FaultPlan, Rule
from bpfsee.targets.selection import ProcessFilter

MAX_LOG = 4_000_000
_EVENTS_PER_READ = 50_000

Record = TypeVar("Record", bound=Structure)


@dataclass(frozen=True, slots=True)
class Site:
    """The calls of one function from one stack."""

    id: int
    function: str
    traits: Trait
    hits: int
    largest: int  # the most bytes that one of them asked for


@dataclass(frozen=True, slots=True)
class RawStack:
    """Where a fault was injected."""

    function: str
    errno: str | None
    subject: str | None  # the call's file, if it has a name
    frames: tuple[tuple[str, int], ...]  # each module's path, and the address in it


class SharedState:
    def __init__(
        self, path: str, plan: FaultPlan, processes: ProcessFilter, options: Option
    ) -> None:
        self._rules: list[Rule] = []
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.fchmod(self._fd, 0o666)  # a child may change its user; the folder's name is secret
            self._log_capacity = self._room_for_log() if plan.log else 0
            os.ftruncate(self._fd, sizeof(State) + self._log_capacity * sizeof(layout.Event))
            # A full disk must fail here, and not as SIGBUS in the program.
            used = sizeof(State) if options & Option.SURVEY else State.sites.offset
            os.posix_fallocate(self._fd, 0, used)
            self._write_plan(plan, processes, options)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._fd)

    def end_faults(self) -> None:
        os.pwrite(self._fd, b"\1", State.totals.offset + layout.Totals.over.offset)

    def totals(self) -> layout.Totals:
        return self._records(layout.Totals, State.totals.offset, 1)[0]

    def counts(self) -> dict[str, dict[str, int]]:
        """For each function that was called, how often it met each outcome."""
        numbers = memoryview(self._read(State.counts.offset, State.counts.size)).cast("q")
        shard, width = len(numbers) // layout.SHARDS, len(layout.OUTCOMES)
        counts: dict[str, dict[str, int]] = {}
        for place in range(shard):
            if (total := sum(numbers[place::shard])) > 0:
                row = counts.setdefault(catalog.NAMES[place // width], {})
                row[layout.OUTCOMES[place % width]] = total
        return counts

    def fired(self) -> list[Rule]:
        records = self._records(layout.Rule, State.rules.offset, len(self._rules))
        return [rule for rule, record in zip(self._rules, records, strict=True) if record.fired]

    def pids(self) -> set[int]:
        size = 4 * min(self.totals().pids, layout.MAX_PIDS)
        return {pid for pid in memoryview(self._read(State.pids.offset, size)).cast("i") if pid > 1}

    def starts(self) -> list[tuple[str, bool]]:
        """Programs in which the shim hasn't loaded, and whether it did in something they ran."""
        records = self._records(layout.Start, State.starts.offset, layout.MAX_STARTS)
        return [(os.fsdecode(each.path), bool(each.passed_on)) for each in records if each.lineage]

    def sites(self) -> list[Site]:
        """In the order in which they were first reached."""
        count = min(self.totals().sites, layout.MAX_SITES)
        return [
            Site(each.id, _name(each.function), Trait(each.traits & 0x7F), each.hits, each.largest)
            for each in self._records(layout.Site, State.sites.offset, count)
            if each.hits
        ]

    def stacks(self) -> list[RawStack]:
        count = min(self.totals().stacks, layout.MAX_STACKS)
        return [
            RawStack(
                _name(each.function),
                errno.errorcode.get(each.error),
                _subject(os.fsdecode(each.subject), each.fd),
                tuple(_frames(bytes(each)[layout.Stack.text.offset :])),
            )
            for each in self._records(layout.Stack, State.stacks.offset, count)
        ]

    def events(self) -> Iterator[list[layout.Event]]:
        count = min(self.totals().logged, self._log_capacity)
        for first in range(0, count, _EVENTS_PER_READ):
            offset = sizeof(State) + first * sizeof(layout.Event)
            yield self._records(layout.Event, offset, min(_EVENTS_PER_READ, count - first))

    def events_dropped(self) -> int:
        logged: int = self.totals().logged
        return max(logged - self._log_capacity, 0)

    def _room_for_log(self) -> int:
        space = os.fstatvfs(self._fd)
        return max(min(MAX_LOG, space.f_bavail * space.f_frsize // 2 // sizeof(layout.Event)), 1)

    def _write_plan(self, plan: FaultPlan, processes: ProcessFilter, options: Option) -> None:
        groups = self._write_rules(plan.rules)
        quirks = list(catalog.QUIRKS)
        header = layout.Plan(
            size=sizeof(State),
            seed=plan.seed,
            short_chance=round(plan.rate * layout.ALWAYS),
            log_capacity=self._log_capacity,
            watched=_bits(_watched(plan, options)),
            shortened=_bits(plan.shortened),
            quirks=sum({1 << quirks.index(quirk) for quirk in plan.quirks}),
            options=options | (Option.ALL_FDS if plan.all_fds else 0),
            groups=groups,
            parent=os.getpid(),
        )
        fixed = bytes(header)[: layout.Plan.paths.offset]
        lists = (_path_globs(plan.paths), processes.include, processes.exclude)
        os.pwrite(self._fd, fixed + b"".join(map(_glob_list, lists)), 0)

    def _write_rules(self, rules: tuple[Rule, ...]) -> int:
        grouped: dict[tuple[str, int | None], list[Rule]] = {}
        for rule in rules:
            grouped.setdefault((rule.function, rule.site), []).append(rule)
        if len(grouped) > layout.MAX_GROUPS or len(rules) > layout.MAX_RULES:
            raise UsageError(
                f"too many faults: the limits are {layout.MAX_RULES} rules "
                f"at {layout.MAX_GROUPS} sites."
            )
        groups = []
        for (function, site), members in grouped.items():
            last, number = max(rule.last for rule in members), catalog.NAMES.index(function)
            groups.append(layout.Group(site or 0, last, 0, number, len(self._rules), len(members)))
            self._rules += members
        os.pwrite(self._fd, b"".join(map(bytes, groups)), State.groups.offset)
        os.pwrite(self._fd, b"".join(map(_packed, self._rules)), State.rules.offset)
        return len(groups)

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, offset).ljust(size, b"\0")

    def _records(self, kind: type[Record], offset: int, count: int) -> list[Record]:
        return list((kind * count).from_buffer_copy(self._read(offset, count * sizeof(kind))))


def _watched(plan: FaultPlan, options: Option) -> Iterable[str]:
    if Option.FIND_OUTPUT in options:
        return {*plan.watched, *catalog.WRITES, *catalog.COPIES, "fwrite", "malloc"}
    return catalog.FAILABLE if Option.SURVEY in options else plan.watched


def _subject(path: str, fd: int) -> str | None:
    if path.startswith("/") and not path.endswith(" (deleted)"):
        return path
    if path.startswith(("pipe:", "socket:")):
        return "a " + path.partition(":")[0]
    return {0: "stdin", 1: "stdout", 2: "stderr"}.get(fd)


def _packed(rule: Rule) -> bytes:
    error = getattr(errno, rule.errno) if rule.errno else 0
    chance = round(rule.rate * layout.ALWAYS)
    return bytes(layout.Rule(rule.first, rule.last, chance, error, rule.size))


def _name(function: int) -> str:
    return catalog.NAMES[function % len(catalog.NAMES)]


def _bits(functions: Iterable[str]) -> c_uint64:
    return c_uint64(sum(1 << catalog.NAMES.index(name) for name in functions))


def _frames(text: bytes) -> Iterator[tuple[str, int]]:
    for line in filter(None, text.split(b"\0")):
        address, _, module = line.partition(b" ")
        if 0 < len(address) <= 16 and not address.strip(b"0123456789abcdef"):
            yield os.fsdecode(module), int(address, 16)


def _path_globs(globs: Iterable[str]) -> list[str]:
    """The shim sees a descriptor's file by its absolute name, with links resolved."""
    spellings = []
    for glob in globs:
        spellings.append(glob)
        if not glob.startswith("*") and ("/" in glob or os.path.islink(glob)):
            folder = os.getcwd().translate({ord(special): f"[{special}]" for special in "*?["})
            spellings += [os.path.normpath(os.path.join(folder, glob)), os.path.realpath(glob)]
    return list(dict.fromkeys(spellings))


def _glob_list(globs: Iterable[str]) -> bytes:
    packed = b"".join(os.fsencode(glob) + b"\0" for glob in globs if glob)
    if len(packed) >= layout.GLOBS_SIZE:
        raise UsageError(f"the globs of one option may have {layout.GLOBS_SIZE} bytes in all.")
    return packed.ljust(layout.GLOBS_SIZE, b"\0")
