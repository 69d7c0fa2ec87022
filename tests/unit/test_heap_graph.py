"""Classifying made-up memory, against a plain reading of valgrind's rules."""

import random

import numpy as np
import pytest

from bpfsee.analysis.heap import graph
from bpfsee.analysis.heap.capture import Capture, View
from bpfsee.analysis.heap.graph import INDIRECT, LOST, POSSIBLE, REACHABLE
from bpfsee.analysis.heap.memory import CopiedMemory
from bpfsee.analysis.heap.scan import classify
from bpfsee.analysis.heap.stacks import ThreadRoots
from bpfsee.processes.mappings import Mapping

BASE, SLOT = 1 << 40, 64


def reference(blocks, memory, roots):
    owner = {start + at: start for start, size in blocks.items() for at in range(max(size, 1))}

    def contents(start):
        return [memory.get(at, 0) for at in range(start, start + blocks[start] - 7, 8)]

    states = dict.fromkeys(sorted(blocks), LOST)
    pending = [(value, True) for value in roots]
    while pending:
        value, is_sure = pending.pop()
        if (start := owner.get(value)) is not None:
            state = REACHABLE if is_sure and value == start else POSSIBLE
            if state > states[start]:
                states[start] = state
                pending += [(each, state == REACHABLE) for each in contents(start)]
    for leader in states:
        pending = contents(leader) if states[leader] == LOST else []
        while pending:
            start = owner.get(pending.pop(), leader)
            if start != leader and states[start] == LOST:
                states[start] = INDIRECT
                pending += contents(start)
    return [states[start] for start in blocks]


def verdict(blocks, memory, slots, registers=(), **options):
    end = BASE + slots * SLOT
    words = np.array([memory.get(at, 0) for at in range(BASE, end, 8)], np.int64)
    image = CopiedMemory([Mapping(BASE, end, "rw-p", 0, 0, 0, "")], [(BASE, end)], words)
    addresses, sizes = np.array(list(blocks.items()), np.uint64).T
    options = {"whole_history": True, **options}
    capture = Capture(View(image, [ThreadRoots(0, registers, 0)]))
    return classify(capture, addresses, sizes, **options).states.tolist()


@pytest.mark.parametrize("seed", range(60))
def test_random_heaps(monkeypatch, seed):
    monkeypatch.setattr("bpfsee.analysis.heap.memory.WINDOW_WORDS", 512)
    monkeypatch.setattr(graph, "_STEP", 100)
    rng = random.Random(seed)
    slots = rng.choice([3, 10, 60, 3000])
    starts = rng.sample(range(BASE, BASE + slots * SLOT, SLOT), slots)
    blocks = {start: rng.choice([0, 5, 24, 30, 64]) for start in starts}

    def pointer():
        return rng.choice(starts) + rng.choice([0, 0, 0, 0, 1, 16, 30, -1])

    density = rng.choice([0.1, 0.3, 0.5, 0.9])
    memory = {at: pointer() for at in range(BASE, BASE + slots * SLOT, 8) if rng.random() < density}
    registers = [pointer() for _ in range(rng.choice([0, 1, 3, slots // 5]))]
    heap = [(BASE, BASE + slots * SLOT)]
    found = verdict(blocks, memory, slots, registers, allocator_ranges=heap)
    assert found == reference(blocks, memory, registers)


def test_an_allocators_memory_is_a_root_only_if_it_may_hold_older_blocks():
    heap = ({BASE: 32}, {BASE + SLOT: BASE}, 2)
    ranges = [(BASE, BASE + 2 * SLOT)]
    assert verdict(*heap, allocator_ranges=ranges) == [LOST]
    assert verdict(*heap, allocator_ranges=ranges, whole_history=False) == [REACHABLE]


def test_a_pointer_into_the_middle_leaves_a_doubt():
    blocks = {BASE + SLOT: 32, BASE: 32}
    registers = [BASE + 16, BASE + SLOT + 16, 2**64 - 1]
    assert verdict(blocks, {}, 2, registers, in_use=lambda: [BASE + SLOT]) == [REACHABLE, POSSIBLE]
