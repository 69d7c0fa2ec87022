"""What `bpfsee heap` takes, by the shape of a heap and by its size."""

import contextlib
import functools
import json
from collections.abc import Iterator

from benchmarks.running import background, medians, run
from benchmarks.tables import Bench, Table
from benchmarks.tools import BPFSEE, build

# The shape, the number of chunks, and their mean size
_HEAPS = [(shape, 1_500_000, 64) for shape in ("tree", "list", "shuffled-list")]
_LARGE_HEAPS = [("tree", 15_000_000, 200)]


def inventories(bench: Bench) -> Iterator[Table]:
    program, saved = build("chunks", bench.scratch), bench.scratch / "heap.json"

    def measure(pid: int) -> tuple[float, ...]:
        sample = run([*BPFSEE, "heap", "-p", str(pid), "-o", saved])
        result = json.loads(saved.read_text())
        return *sample[:2], result["resident_bytes"] / 2**20, result["pause_ns"] / 1e6

    rows = [["Shape", "Chunks", "Process", "Time", "Peak memory", "Longest pause"]]
    for heaps, rounds in ((_HEAPS, bench.rounds), (_LARGE_HEAPS, 1)):
        with contextlib.ExitStack() as running:
            cases = {}
            for heap in heaps:
                pid = running.enter_context(background([program, *map(str, heap)], b"ready"))
                cases[heap] = functools.partial(measure, pid)
            for (shape, count, _), figures in medians(cases, rounds).items():
                rows.append([shape, f"{count:,}", *_cells(figures)])
    yield "`heap` on a process that sleeps, from start to report", rows


def _cells(figures: tuple[float, ...] | str) -> list[str]:
    if isinstance(figures, str):
        return ["", figures, "", ""]
    seconds, peak_mb, resident_mb, pause_ms = figures
    return [f"{resident_mb:,.0f} MB", f"{seconds:.2f} s", f"{peak_mb:.0f} MB", f"{pause_ms:.1f} ms"]
