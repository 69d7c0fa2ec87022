"""Threads in memory: the parts of their stacks that hold only leftovers, and their storage."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bpfsee.analysis.heap.memory import Memory, Numbers, Range
from bpfsee.arch import registers

# glibc's thread control block (TCB), which sits at the top of a thread's stack
_TCB_BYTES = 2304
_TCB_ALIGNMENT = 64
_DTV, _SELF, _LIST, _TID = 8, 16, 704, 720
_DTV_HEADER_BYTES = 16
_JOINED = 0xFFFFFFFF
_MAX_BYTES_ABOVE_TCB = 16 << 10


class ThreadRoots(NamedTuple):
    sp: int
    registers: Sequence[int]
    thread_pointer: int
    interrupted: bool = False  # stopped at any instruction, so data may lie just below sp
    tid: int = 0


def dead_stack_ranges(
    memory: Memory, threads: Sequence[ThreadRoots], tcbs: list[int]
) -> Iterator[Range]:
    for thread in threads:
        top = thread.sp - registers.RED_ZONE_BYTES * thread.interrupted
        mapping = memory.mapping_at(thread.sp)
        if mapping and mapping.path == "[stack]":
            yield mapping.start, top
        elif (base := _stack_base(memory, thread.thread_pointer)) and top < thread.thread_pointer:
            yield base, top  # empty if the thread is on a coroutine's or a signal stack
    running = {thread.thread_pointer for thread in threads}
    for tcb in tcbs:
        tid = memory.word(tcb + _TID) & 0xFFFFFFFF
        if tcb not in running and tid in (0, _JOINED) and (base := _stack_base(memory, tcb)):
            yield base, tcb
            is_detached = memory.array(tcb, _TCB_BYTES // 8).count(tcb) > 2  # its own joiner
            if tid == _JOINED or is_detached:  # nobody can get at its argument or result now
                yield tcb + _DTV + 8, tcb + _TCB_BYTES


def tls_tables(memory: Memory, threads: Sequence[ThreadRoots], tcbs: list[int]) -> list[int]:
    """The start of each thread's table of thread-local storage, which glibc holds by its inside."""
    every = {*tcbs, *(thread.thread_pointer for thread in threads)}
    return [memory.word(tcb + _DTV) - _DTV_HEADER_BYTES for tcb in every]


def _stack_base(memory: Memory, tcb: int) -> int | None:
    """glibc and musl both note the stack's address and size side by side, at no fixed place.

    The mapping can't tell: it may have merged with its neighbours.
    """
    if memory.mapping_at(tcb) is None:
        return None
    for base, size in itertools.pairwise(memory.array(tcb, _TCB_BYTES // 8)):
        if size < base < tcb - 4096 and 0 < base + size - tcb < _MAX_BYTES_ABOVE_TCB:
            return base
    return None


def control_blocks(memory: Memory, first: int, words: Numbers) -> list[int]:
    """Those in a window that are still in one of glibc's lists of stacks."""
    step = _TCB_ALIGNMENT // 8
    heads, selves = words[::step], words[_SELF // 8 :: step]
    indexes = np.flatnonzero((heads == selves) & (heads > 0)) * step
    found = words[indexes]
    found = found[found == memory.address_of(first + indexes)]
    if not len(found):
        return []
    is_listed = memory.gather(memory.gather(found + _LIST) + 8) == found + _LIST
    return list(found[is_listed].tolist())
