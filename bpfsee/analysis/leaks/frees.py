"""Finds double, invalid and mismatched frees among those that an engine has recorded."""

import weakref
from collections.abc import Iterator, Sequence

from bpfsee.analysis.leaks import allocators
from bpfsee.analysis.leaks.records import Counts, Frees, Origin, Process, StackTable
from bpfsee.analysis.leaks.stacks import called_function
from bpfsee.binaries.address_space import Place
from bpfsee.binaries.modules import Module
from bpfsee.results.gaps import Gaps
from bpfsee.results.leaks import BadFreeKind

# glibc gives a thread's cached chunks to `free` again as that thread ends.
_THREAD_CLEANUP = (
    *("tcache_thread_shutdown", "__malloc_arena_thread_freeres"),
    *("__libc_thread_freeres", "start_thread"),
)
# A block must be freed by a function of the family that made it.
_FAMILIES = {"_Znw": "new", "_Zdl": "new", "_Zna": "new[]", "_Zda": "new[]"}


class FreeChecker:
    """A free is blamed only if no allocation that went unseen can explain it."""

    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        self._seen_whole: weakref.WeakSet[Process] = weakref.WeakSet()
        self._seen_in_part: weakref.WeakSet[Process] = weakref.WeakSet()
        self._named_in_gap: set[str] = set()

    def notice(self, process: Process, sees_all_blocks: bool) -> None:
        has_unknown_ways = any(map(allocators.may_have_other_entries, process.modules))
        if has_unknown_ways or not sees_all_blocks:
            self._seen_in_part.add(process)
        if has_unknown_ways and sees_all_blocks and process.exe not in self._named_in_gap:
            self._named_in_gap.add(process.exe)
            self._gaps.add(
                "double and invalid frees were not checked",
                "Its own allocator may make blocks in ways that bpfsee doesn't know.",
                name=process.exe,
                incomplete=False,
            )

    def note_whole_history(self, process: Process) -> None:
        self._seen_whole.add(process)

    def bad_frees(self, counts: Counts, stacks: StackTable) -> Iterator[tuple[BadFreeKind, Frees]]:
        suspects = [
            frees
            for frees in counts.bad_frees
            if frees.process not in self._seen_in_part
            and (frees.origin or frees.process in self._seen_whole)
        ]
        walked = stacks.walked({frees.call.stack for frees in suspects})
        for frees in suspects:
            if not _is_allocators_own(walked[frees.call.stack].places, stacks):
                yield "double" if frees.origin else "invalid", frees
        for frees in _mismatches(counts.frees_by_origin, stacks):
            yield "mismatched", frees


def _is_allocators_own(places: Sequence[Place], stacks: StackTable) -> bool:
    module = places[0][0] if places else None
    if not isinstance(module, Module):
        return False
    if module.is_static_program:
        return any(frame.function in _THREAD_CLEANUP for frame in stacks.namer.frames_at(places[0]))
    is_all_libc = module.has_c_library and all(place[0] is module for place in places)
    return is_all_libc or allocators.is_allocator_library(module)


def _mismatches(rows: Sequence[Frees], stacks: StackTable) -> Iterator[Frees]:
    calls = {call for frees in rows for call in (frees.call, frees.origin) if call}
    walked = stacks.walked({call.stack for call in calls})

    def family(call: Origin) -> str | None:
        name = called_function(walked[call.stack].places)
        return name and _FAMILIES.get(name[:4], "malloc")

    def is_in_own_operator(call: Origin) -> bool:
        """A program's own operator new or delete may well use malloc or free."""
        frames = map(stacks.namer.frames_at, walked[call.stack].places[:3])
        names = [frame.function or "" for each in frames for frame in each]
        return any(name.startswith(("operator new", "operator delete")) for name in names)

    families = {call: family(call) for call in calls}
    for frees in rows:
        pair = [frees.origin or frees.call, frees.call]
        made, freed = map(families.get, pair)
        by_c = (call for call in pair if families[call] == "malloc")
        if made and freed and made != freed and not any(map(is_in_own_operator, by_c)):
            yield frees
