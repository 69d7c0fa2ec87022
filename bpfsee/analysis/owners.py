"""Decides whom a row belongs to: one process, all processes of one name, or the whole target."""

from typing import NamedTuple, Protocol

MOST_PAST_PROCESSES = 2000


class Process(Protocol):
    pid: int
    exe: str
    is_alive: bool

    @property
    def comm(self) -> str: ...


class Owner(NamedTuple):
    """`pid` is None in a total over the processes of one name, and `comm` too in one over all."""

    pid: int | None = None
    comm: str | None = None


class Owners:
    """In an open-ended trace, rows mustn't pile up. So past a limit, processes that have ended
    share a row for each name."""

    def __init__(self, by_process: bool, is_open_ended: bool, by_name: bool = False) -> None:
        self._by_process, self._is_open_ended, self._by_name = by_process, is_open_ended, by_name
        self._past: set[Owner] = set()

    def of(self, process: Process) -> Owner:
        if not self._by_process:
            return Owner(None, process.comm if self._by_name else None)
        owner = Owner(process.pid, process.comm)
        if self._is_open_ended and not process.is_alive and owner not in self._past:
            if len(self._past) >= MOST_PAST_PROCESSES:
                return Owner(None, process.comm)
            self._past.add(owner)
        return owner
