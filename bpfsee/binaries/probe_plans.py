"""The probes that one file's functions need. Disassembly is slow, so answers are kept."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bpfsee.binaries import cache
from bpfsee.binaries.elf import Elf
from bpfsee.binaries.x86.site import Site

if TYPE_CHECKING:
    from bpfsee.binaries.x86.planner import Planner


class Request(NamedTuple):
    address: int
    arguments: int = 0  # how many the entry probe must see
    result: bool = False  # whether the exit probes must see it
    exits: bool = True
    trusted: bool = False  # known to bear a return probe
    debugged: bool = False  # a debugger or strace would notice return probes


class Jump(NamedTuple):
    """A way from inside the file to a function's entry site, other than a call."""

    site: Site
    origins: list[int]  # the functions whose calls lead to it; 0 for any through a pointer
    is_tail_call: bool  # as opposed to shared code, or a loop


class Plan(NamedTuple):
    entry: Site
    exits: list[Site]
    sees_every_exit: bool
    jumps: list[Jump]
    leaves_file: bool  # it can end in a jump to another library, and so by that one's exits


class Handover(NamedTuple):
    """The file makes a pointer to one of its own functions, as mktime does to localtime_r."""

    taker: int  # the instruction that does so
    origins: list[int]  # the functions whose calls lead there; 0 for any
    returns: list[int]  # of the calls that may go through that pointer


class Function(NamedTuple):
    """Names that share code, and so can't be told apart."""

    names: list[str]
    addresses: list[int]  # one for each version and kind of CPU
    in_vdso: bool
    in_tables: bool  # its own library calls it through pointers
    is_taken: bool  # its own file's code makes a pointer to it


class Extent(NamedTuple):
    """Where a library's code is in its file."""

    start: int
    end: int
    strays: Sequence[tuple[int, int]] = ()  # in a static program: its parts ahead of `start`

    def holds(self, address: int) -> bool:
        return any(low <= address < high for low, high in ((self.start, self.end), *self.strays))


class ProbePlans:
    def __init__(self, elf: Elf) -> None:
        self.elf = elf
        self._answers: dict[str, Any] = json.loads(cache.load("plans", elf.digest) or "{}")
        self._saved = len(self._answers)
        self.plan = functools.cache(self._plan)

    def save(self) -> None:
        if len(self._answers) > self._saved and not self.elf.has_changed():
            cache.store("plans", self.elf.digest, json.dumps(self._answers).encode())
            self._saved = len(self._answers)

    def _plan(self, request: Request) -> Plan | None:
        """None if the function has no instruction that can be probed."""
        answer = self._recall(repr(tuple(request)), lambda planner: planner.plan(request))
        if answer is None:
            return None
        entry, exits, sees_every_exit, jumps, leaves_file = answer
        jumps = [Jump(Site(*site), *rest) for site, *rest in jumps]
        exits = [Site(*site) for site in exits]
        return Plan(Site(*entry), exits, sees_every_exit, jumps, leaves_file)

    @functools.cached_property
    def functions(self) -> list[Function]:
        """The exported ones."""
        return [Function(*each) for each in self._recall("exports", lambda p: p.exported())]

    def linked_library(self, names: frozenset[str]) -> tuple[list[Function], Extent]:
        """In a static program: the library functions that it uses, and that library's extent."""
        functions, extent = self._recall(f"linked {len(names)}", lambda p: p.linked(names))
        return [Function(*each) for each in functions], Extent(*extent)

    def returns_between(self, start: int, end: int) -> list[int]:
        """The return addresses of the calls there."""
        returns: list[int] = self._recall(
            f"returns {start} {end}", lambda planner: planner.returns_between(start, end)
        )
        return returns

    def callback_returns(self, is_loader: bool = False) -> list[int]:
        """The return addresses in this file that a function it was handed can have."""
        returns: list[int] = self._recall(
            f"callback returns {is_loader}", lambda planner: planner.callback_returns(is_loader)
        )
        return returns

    def handovers(self, address: int) -> list[Handover]:
        found = self._recall(f"handovers {address}", lambda planner: planner.handovers(address))
        return [Handover(*each) for each in found]

    def calls_to(self, address: int) -> list[int]:
        calls: list[int] = self._recall(f"calls {address}", lambda p: p.calls_to(address))
        return calls

    def name_called_at(self, address: int) -> str | None:
        """The import that the call which ends just after `address` goes to."""
        name: str | None = self._recall(f"callee {address}", lambda p: p.name_called_at(address))
        return name

    def entries_to(self, address: int) -> list[int]:
        """The start of the function there, then those of the functions that jump to it."""
        entries: list[int] = self._recall(f"entries {address}", lambda p: p.entries_to(address))
        return entries

    def _recall(self, question: str, answer: Callable[["Planner"], Any]) -> Any:
        if question not in self._answers:
            self._answers[question] = answer(self._planner)
        return self._answers[question]

    @functools.cached_property
    def _planner(self) -> "Planner":
        from bpfsee.binaries.x86.planner import Planner  # a warm run needs no disassembler

        return Planner(self.elf)
