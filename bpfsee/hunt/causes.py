"""Tells which findings have one cause, so that one change to the program would mend them all."""

import itertools
from collections.abc import Hashable

from bpfsee.faults.state import RawStack
from bpfsee.hunt.judging import Judgement

FULL_STDOUT = "stdout is not checked"

Frames = tuple[tuple[str, int], ...]


def cause_of(judgement: Judgement, fault: RawStack | None) -> Hashable:
    """Returns a value that is equal for findings of one kind and one cause."""
    # The failure of fopen, and of the malloc inside it, meet the same code of the program's.
    faulted = outside_libc(fault) if fault else ()
    died = outside_libc(judgement.death) if judgement.death else ()
    if judgement.new_exits:  # Many errors can lead to one exit that has the wrong status.
        return judgement.new_exits
    if judgement.kind == "abort" and died:
        return tuple(frame for frame in died if frame not in faulted) or died[0]
    if judgement.kind == "crash" and died:
        # The stacks part at the call whose result wasn't checked, however deep the fault was.
        unchecked = [frame for frame in faulted if frame not in died][-1:]
        return died[0], *unchecked
    return faulted


def is_stdio_output(fault: RawStack | None) -> bool:
    """Returns whether stdio failed to write to stdout. Any printf may be the one that flushes."""
    if fault is None or (fault.subject, fault.errno) != ("stdout", "ENOSPC"):
        return False
    return fault.function in ("fwrite", "fflush", "fclose") or any(map(_is_libc, fault.frames[:1]))


def outside_libc(stack: RawStack) -> Frames:
    return tuple(itertools.dropwhile(_is_libc, stack.frames)) or stack.frames


def _is_libc(frame: tuple[str, int]) -> bool:
    return frame[0].rpartition("/")[2].startswith(("libc.so", "ld-linux", "libstdc++"))
