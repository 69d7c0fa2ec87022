"""The verdict on the blocks that an engine saw a process allocate, and not free."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap import doubts, musl, stacks
from bpfsee.analysis.heap.capture import Capture, View, scan_errors
from bpfsee.analysis.heap.doubts import Doubt
from bpfsee.analysis.heap.glibc.survey import survey
from bpfsee.analysis.heap.graph import INDIRECT, POSSIBLE, REACHABLE, Graph, Indexes, States, judge
from bpfsee.analysis.heap.interior import InteriorPointers
from bpfsee.analysis.heap.memory import Mask, Numbers, Range, are_among, are_inside
from bpfsee.analysis.heap.pointers import Blocks, PointerFinder, Roots
from bpfsee.results.gaps import Gaps

_QUIET_PASSES = 2  # In so many passes in a row, none of the lost blocks may turn up.
_MOST_PASSES = 12
_MOST_SECOND_LOOKS = 500_000

_NONE = np.empty(0, np.int32)

# Gives the addresses of blocks that are known to be in use, as those freed since the capture are.
InUse = Callable[[], Sequence[int] | NDArray[Any]]


@dataclass
class Verdict:
    states: States  # for each block, an index into graph.STATES
    # The sources and targets of the pointers from blocks that aren't reachable
    lost_pointers: tuple[Indexes, Indexes] = (_NONE, _NONE)
    doubts: list[Doubt] = field(default_factory=list)

    def add_gaps_to(self, gaps: Gaps, name: str) -> None:
        for doubt in self.doubts:
            gaps.add(doubt.cause, doubt.advice, name=name, incomplete=doubt.is_grave)


class Findings(NamedTuple):
    """What one pass over all the memory gives."""

    graph: Graph
    roots: Roots  # but for those in the dead parts of stacks
    finder: PointerFinder
    tcbs: list[int]
    musl_pages: Numbers


@scan_errors()
def classify(
    capture: Capture,
    addresses: NDArray[Any],
    sizes: NDArray[Any],
    *,
    whole_history: bool,
    allocator_ranges: Sequence[Range] | None = None,
    in_use: InUse = tuple,
) -> Verdict:
    """Blocks are numbered in the order given. Raises ScanError.

    `whole_history` says that the process has no other blocks. `allocator_ranges` is the memory of
    an allocator other than glibc's and musl's, as far as it is known, or None if there is none.
    """
    states = np.empty(len(addresses), np.uint8)
    if not len(states):
        return Verdict(states)
    order = np.argsort(addresses).astype(np.int32)
    blocks = Blocks(addresses[order].astype(np.int64), sizes[order].astype(np.int64))
    whole_history &= not capture.runs_on
    with capture.view() as view:
        verdict, damaged = _judge(view, blocks, whole_history, allocator_ranges, in_use)
    verdict.doubts += doubts.about_damage(view, damaged)
    is_settled = view.is_still or confirm(capture, blocks, verdict.states, in_use)
    verdict.doubts += doubts.about(view, bool((verdict.states <= INDIRECT).any()), is_settled)
    states[order] = verdict.states
    sources, targets = verdict.lost_pointers
    return Verdict(states, (order[sources], order[targets]), verdict.doubts)


def find_pointers(view: View, blocks: Blocks) -> Findings:
    memory = view.memory
    finder = PointerFinder(memory, blocks, InteriorPointers(memory, *blocks))
    tcbs, musl_pages = [], [np.empty(0, np.int64)]
    for first, words in memory.windows():
        finder.take(first, words)
        tcbs += stacks.control_blocks(memory, first, words)
        musl_pages.append(musl.meta_pages(first, words))
    graph, (places, targets) = finder.finish()
    is_live = ~are_inside([*stacks.dead_stack_ranges(memory, view.threads, tcbs, places)], places)
    roots = Roots(places[is_live], targets[is_live])
    return Findings(graph, roots, finder, tcbs, np.concatenate(musl_pages))


def confirm(capture: Capture, blocks: Blocks, states: States, in_use: InUse = tuple) -> bool:
    """Corrects the `states` of a pass during which threads ran. Returns whether they settled.

    A pointer that moves can be missed by a pass. But a lost block never gets a pointer back and
    never changes, so further passes look for the lost blocks alone, until no more turn up.
    """
    suspects = np.flatnonzero(states <= POSSIBLE)  # Those get one more look.
    if len(suspects) > _MOST_SECOND_LOOKS:
        suspects = np.flatnonzero(states <= INDIRECT)
    contents, quiet_passes, passes = None, 0, 1
    while len(suspects) and quiet_passes < _QUIET_PASSES and passes < _MOST_PASSES:
        chosen = Blocks(blocks.starts[suspects], blocks.sizes[suspects], blocks.are_rounded)
        with capture.view() as later:
            earlier, contents = contents, later.memory.rows(chosen.starts, 2)
            contents[chosen.sizes[:, None] < [8, 16]] = 0
            has_changed = contents != (contents if earlier is None else earlier)
            changed = chosen.starts[has_changed.any(axis=1)]
            found = _judge(later, chosen, False, None, in_use, changed)[0].states
        were_lost = states[suspects] <= INDIRECT
        are_lost = were_lost & (found <= INDIRECT)
        states[suspects] = np.where(were_lost, found, np.maximum(found, POSSIBLE))
        quiet_passes = quiet_passes + 1 if (are_lost == were_lost).all() else 0
        suspects, contents, passes = suspects[are_lost], contents[are_lost], passes + 1
    return not len(suspects) or quiet_passes >= _QUIET_PASSES


def _judge(
    view: View,
    blocks: Blocks,
    whole_history: bool,
    allocator_ranges: Sequence[Range] | None,
    in_use: InUse,
    changed: Numbers | Indexes = _NONE,
) -> tuple[Verdict, list[Range]]:
    """Makes one pass. It also returns where the heap seemed damaged."""
    memory, starts = view.memory, blocks.starts
    findings = find_pointers(view, blocks)
    graph, (places, targets) = findings.graph, findings.roots
    are_in_use: Mask = are_among(starts, np.append(np.asarray(in_use(), np.int64), changed))
    glibc = survey(memory, starts, are_in_use, places, whole_history)
    musl_slots = musl.unused_ranges(memory, findings.musl_pages, starts[~are_in_use])
    are_unused = glibc.are_unused | are_inside(musl_slots, places)
    if whole_history:
        are_unused |= are_inside([*(allocator_ranges or ())], places)
    held = [value for thread in view.threads for value in thread.registers]
    held += [*view.held_by_kernel, *stacks.tls_tables(memory, view.threads, findings.tcbs)]
    freed = np.flatnonzero(are_in_use | glibc.are_freed).astype(np.int32)
    roots = np.concatenate([targets[~are_unused], findings.finder.targets_of(held), freed])
    if blocks.are_rounded:  # They come from an earlier pass, and no engine tells of their frees.
        are_seen = glibc.are_glibcs & ~are_inside(glibc.damaged, starts)
        gone = np.flatnonzero(are_seen & ~glibc.are_chunks)
        unsure = np.flatnonzero(~are_seen | glibc.may_be_cached)
        roots = np.concatenate([roots, gone, unsure + len(starts)]).astype(np.int32)
    states = judge(graph, [(roots, np.full(len(roots), REACHABLE, np.uint8))])

    verdict = Verdict(states)
    if batches := [*graph.pointers_from(np.flatnonzero(states < REACHABLE).astype(np.int32))]:
        sources, targets = map(np.concatenate, zip(*batches, strict=True))
        verdict.lost_pointers = sources, targets
    if allocator_ranges is None:
        are_known = glibc.are_glibcs | are_in_use | are_inside(musl_slots, starts)
        # While threads run, a heap can appear after the mappings have been listed.
        if are_known.mean() < (1 if view.is_paused else 0.5):
            verdict.doubts.append(doubts.UNKNOWN_LAYOUT)
    elif not whole_history:
        verdict.doubts.append(doubts.FOREIGN_ALLOCATOR)
    if len(view.threads) > 1 and glibc.are_glibcs.any() and not findings.tcbs:
        verdict.doubts.append(doubts.UNKNOWN_THREADS)
    return verdict, glibc.damaged
