"""Calls that are listed one by one: the slow ones, and those that are still blocked."""

import heapq
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bpfsee.analysis.syscalls.records import Details, OpenCall, error_name, unpack
from bpfsee.analysis.syscalls.roles import use_of
from bpfsee.analysis.syscalls.subjects import OTHER, Subjects
from bpfsee.arch import syscalls as abi
from bpfsee.results.syscalls import SingleCall, is_idle_wait

# Idle waits are kept apart, so that they can't push other calls out.
MOST_KEPT = {False: 1000, True: 100}


class Clock(NamedTuple):
    """When the trace began."""

    engine_ns: int  # by the clock of the engine's records
    unix_ns: int


class SlowCalls:
    """Keeps the slowest of the `struct slow_call` records that it is given."""

    def __init__(self) -> None:
        self._heaps: dict[bool, list[tuple[int, int, Any]]] = {False: [], True: []}
        self._arrivals = itertools.count()

    def __iter__(self) -> Any:
        return (record for heap in self._heaps.values() for _, _, record in heap)

    def add(self, record: Any) -> None:
        is_idle = is_idle_wait(unpack(record.what).syscall.name)
        heap = self._heaps[is_idle]
        push = heapq.heappush if len(heap) < MOST_KEPT[is_idle] else heapq.heappushpop
        push(heap, (record.ns, next(self._arrivals), record))

    def least_kept_ns(self) -> list[int]:
        """How long a call must take to be kept: first for work, then for idle waits."""
        heaps = self._heaps.items()
        return [heap[0][0] if len(heap) >= MOST_KEPT[is_idle] else 0 for is_idle, heap in heaps]


def longest(calls: Iterable[OpenCall]) -> list[OpenCall]:
    """Chooses the open calls that are listed."""
    groups: dict[bool, list[OpenCall]] = {False: [], True: []}
    for call in sorted(calls, key=lambda call: -call.ns):
        groups[is_idle_wait(unpack(call.what).syscall.name)].append(call)
    return [call for is_idle, group in groups.items() for call in group[: MOST_KEPT[is_idle]]]


def slow_call(record: Any, subjects: Subjects, clock: Clock) -> SingleCall:
    syscall, error, *_ = unpack(record.what)
    # These two have replaced the registers by the time that they return.
    has_arguments = error or not syscall.name.startswith(("execve", "rt_sigreturn"))
    arguments = list(record.arguments) if has_arguments else []
    names = [subjects.name(key) for key in record.subjects if key]
    call = _single_call(syscall, names, arguments, record.began_ns - clock.engine_ns, clock)
    call.duration_ns, call.pid, call.tid = record.ns, record.pid, record.tid
    call.comm = os.fsdecode(bytes(record.comm).partition(b"\0")[0])
    call.result = record.result if record.has_result else None
    call.error = error_name(error) if error else None
    return call


def blocked_call(
    open_call: OpenCall, details: Details, subjects: Subjects, at_ns: int | None, clock: Clock
) -> SingleCall:
    """`at_ns` is None in a trace without times."""
    files = [name for name in map(subjects.name, open_call.descriptors) if name != OTHER]
    call = _single_call(
        unpack(open_call.what).syscall, details.paths or files, details.arguments, at_ns, clock
    )
    call.duration_ns = None if at_ns is None else open_call.ns
    call.pid, call.tid, call.comm = open_call.pid, open_call.tid, details.comm
    call.blocked, call.holder = True, details.holder
    return call


def _single_call(
    syscall: abi.Syscall,
    names: Sequence[str],
    registers: Sequence[int],
    at_ns: int | None,
    clock: Clock,
) -> SingleCall:
    call = SingleCall(syscall=syscall.name, abi=syscall.abi)
    call.arguments = [value - (value >> 63 << 64) for value in registers[: syscall.argument_count]]
    if at_ns is not None:
        call.at_ns = max(at_ns, 0)
        call.unix_ns = clock.unix_ns + call.at_ns
    use = use_of(syscall)
    if names:
        call.subject = " -> ".join(names)
    elif registers and syscall.name.startswith("futex") and syscall.name != "futex_waitv":
        call.subject = f"futex {registers[0]:#x}"
    elif registers and (descriptors := use.descriptors_in(registers)):
        call.subject = " -> ".join(f"fd {fd}" for fd in descriptors)
    return call
