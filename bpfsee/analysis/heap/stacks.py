"""Threads in memory: the parts of their stacks that hold only leftovers, and their storage."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bpfsee.analysis.heap.memory import Memory, Numbers, Range
from bpfsee.analysis.heap.threads import ThreadRoots
from bpfsee.arch import registers

# glibc's thread control block (TCB), which sits at the top of a thread's stack
_TCB_BYTES = 2304
_TCB_ALIGNMENT = 64
_DTV, _SELF, _LIST, _TID, _STATE = 8, 16, 704, 720, 776
_IS_RELEASED = 0x20  # It was joined, or it was detached and has ended.
_DTV_HEADER_BYTES = 16
_JOINED = 0xFFFFFFFF  # as its tid, before glibc 2.43
_MAX_BYTES_ABOVE_TCB = 16 << 10


def dead_stack_ranges(
    memory: Memory, threads: Sequence[ThreadRoots], tcbs: list[int], roots: Numbers
) -> Iterator[Range]:
    """`roots` are the addresses, in order, at which it matters."""
    for thread in threads:
        top = thread.sp
        first, stop = roots.searchsorted([top - registers.RED_ZONE_BYTES, top])
        if first < stop and thread.may_use_red_zone():
            top -= registers.RED_ZONE_BYTES
        if stack := stack_of(memory, thread):
            yield stack[0], top
    running = {thread.thread_pointer for thread in threads}
    for tcb in tcbs:
        tid, state = (memory.word(tcb + offset) & 0xFFFFFFFF for offset in (_TID, _STATE))
        if tcb not in running and tid in (0, _JOINED) and (base := stack_base(memory, tcb)):
            yield base, tcb
            if state & _IS_RELEASED:  # Nobody can get at its argument or its result now.
                yield tcb + _DTV + 8, tcb + _TCB_BYTES


def stack_of(memory: Memory, thread: ThreadRoots) -> Range | None:
    """None if the thread is on a coroutine's stack or a signal stack."""
    mapping = memory.mapping_at(thread.sp)
    if mapping and mapping.path == "[stack]":
        return mapping.start, mapping.end
    base = stack_base(memory, thread.thread_pointer)
    return (
        (base, thread.thread_pointer)
        if base and base <= thread.sp < thread.thread_pointer
        else None
    )


def tls_tables(memory: Memory, threads: Sequence[ThreadRoots], tcbs: list[int]) -> list[int]:
    """The start of each thread's table of thread-local storage, which glibc holds by its inside."""
    every = {*tcbs, *(thread.thread_pointer for thread in threads)}
    return [memory.word(tcb + _DTV) - _DTV_HEADER_BYTES for tcb in every]


def stack_base(memory: Memory, tcb: int) -> int | None:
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
