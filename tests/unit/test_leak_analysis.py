"""From made-up records to a result, with no engine."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from bpfsee.analysis.heap.capture import Capture, View
from bpfsee.analysis.heap.memory import CopiedMemory
from bpfsee.analysis.leaks import allocators
from bpfsee.analysis.leaks.analysis import LeakAnalysis
from bpfsee.analysis.leaks.options import LeaksOptions
from bpfsee.analysis.leaks.records import Blocks, Counts, Holding, Origin, Remains, Volume
from bpfsee.binaries.address_space import UnreadFile
from bpfsee.binaries.modules import Modules
from bpfsee.binaries.namer import Namer, WalkedStack
from bpfsee.processes.launch import Launch
from bpfsee.processes.mappings import Mapping
from bpfsee.processes.target import Target
from bpfsee.results.gaps import Gaps

LIBRARIES = "/usr/lib/x86_64-linux-gnu"
MEMORY = 0x10000  # where the one page of a made-up process is
CUT = 9  # the number of a stack whose walk stopped early


@dataclass(eq=False)
class Process:
    modules: list = field(default_factory=list)
    pid: int = 7
    comm: str = "app"
    exe: str = "./app"
    real_exe: str = "/home/me/app"
    code: tuple = ()


class Stacks:
    """Each has one frame, whose offset is the stack's number."""

    namer = Namer()

    def walked(self, keys):
        return {key: WalkedStack([(UnreadFile("/app"), key - 1)], key != CUT) for key in keys}


def module(path):
    return Modules(Gaps()).of_path(str(path))


@pytest.fixture
def analysis():
    analysis = LeakAnalysis(LeaksOptions(), Target(launch=Launch(("./app",))))
    assert analysis.number_of(module(f"{LIBRARIES}/libc.so.6"), 0x1000, "malloc") == 0
    return analysis


def blocks(*rows):
    """Each row has an offset in the page, a size and a stack."""
    offsets, sizes, stacks = np.array(rows, np.uint64).T
    return Blocks(offsets + MEMORY, sizes, np.zeros_like(sizes), stacks)


def capture(pointers):
    """`pointers` leads from offsets in the page to others."""
    words = np.zeros(512, np.int64)
    for source, target in pointers.items():
        words[source // 8] = MEMORY + target
    page = Mapping(MEMORY, MEMORY + 4096, "rw-p", 0, 0, 0, "")
    return Capture(View(CopiedMemory([page], [page[:2]], words), []))


def states_of(result):
    return {(site.stack[1].offset, site.state): site.sizes for site in result.sites}


def test_blocks_are_judged_and_grouped(analysis):
    held = blocks((256, 16, 1), (512, 16, 2), (768, 16, 2), (1024, 32, 2), (1280, 48, 3))
    analysis.add(Remains(Process(), held, capture({0: 256, 512: 1280})), Stacks())
    result = analysis.result(Counts(), Stacks())
    assert states_of(result) == {
        (1, "reachable"): [(16, 1)],
        (2, "lost"): [(16, 2), (32, 1)],
        (3, "indirect"): [(48, 1)],
    }
    assert (result.totals.unfreed.bytes, result.totals.lost.blocks) == (128, 3)
    assert (result.sites[0].stack[0].function, result.passes) == ("malloc", False)


def test_a_block_that_was_freed_just_after_the_scan_is_not_lost(analysis):
    held = blocks((256, 16, 1), (512, 16, 2))._replace(were_in_use=np.array([1, 0]))
    analysis.add(Remains(Process(), held, capture({256: 512})), Stacks())
    assert analysis.result(Counts(), Stacks()).totals.reachable.blocks == 2


def test_blocks_without_a_capture_fail_the_gate(analysis):
    analysis.add(Remains(Process(), blocks((256, 16, 1))), Stacks())
    result = analysis.result(Counts(), Stacks())
    assert (states_of(result), result.passes) == ({(1, "unknown"): [(16, 1)]}, False)


def test_totals_include_what_has_no_row(analysis):
    counts = Counts([Volume("./app", Origin(0, 1), 5, 500)], 4, 2, 20)
    result = analysis.result(counts, Stacks())
    assert (result.allocations, result.frees, result.allocated_bytes) == (7, 4, 520)
    assert (result.busiest[0].allocations, result.allocators) == (5, ["libc.so.6"])


def test_only_what_keeps_rising_is_growing(analysis):
    process = Process()
    for second in range(8):
        sizes = {CUT: 100 * second, 2: 100 * min(second, 3), 3: 900 * (second % 2)}
        holdings = [Holding(process, Origin(0, key), 1, size) for key, size in sizes.items()]
        analysis.history.sample(second * 10**9, lambda: 0, holdings.copy)
    (site,) = analysis.result(Counts(), Stacks()).growing
    assert (site.stack[1].offset, site.bytes_per_second, site.steadiness) == (CUT, 100, 1)


def test_a_program_whose_allocator_is_hidden_is_a_gap(analysis, build):
    stripped = module(build("leaks_scenes.c", "-static", "-s"))
    assert not analysis.notice(Process([stripped]), is_reported=True)
    result = analysis.result(Counts(), Stacks())
    assert not result.passes
    assert "static and stripped" in result.gaps[0].advice


def test_glibcs_entry_points():
    found = {e.name: e.arguments for e in allocators.entry_points(module(f"{LIBRARIES}/libc.so.6"))}
    assert found["calloc"] == allocators.Arguments(size=1, count_=2)
    assert found["posix_memalign"] == allocators.Arguments(size=3, result_at=1)
    assert list(found.values()).count(None) == 1  # free has aliases
