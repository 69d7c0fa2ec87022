"""What is measured. Each suite gives titled tables."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import servers
from benchmarks.following import following
from benchmarks.programs import programs
from benchmarks.running import Command, background, medians, run
from benchmarks.tools import BPFSEE, Tool, build

Table = tuple[str, list[list[str]]]  # the first row is the header
Figures = tuple[float, ...] | str

_CALLS = [
    "bpfsee calls",
    "bpfsee calls --count-only",
    "bpfsee calls --sample",
    "uftrace",
    "ltrace -c",
]
_SYSCALLS = ["bpfsee syscalls", "syscount -L", "perf trace -s", "strace -c"]
_LEAKS = ["bpfsee leaks", "LeakSanitizer", "heaptrack", "valgrind"]
_FAULTS = ["bpfsee fault", "fiu-run -x"]
_FAMILIES = [*_CALLS, *_SYSCALLS, *_LEAKS, *_FAULTS]
_EVENTS = {
    "strlen": ("A strlen call", [*_CALLS, "bpftrace, one uprobe"]),
    "syscall": (
        "A system call",
        [
            *_SYSCALLS,
            *("bpftrace, syscalls", "bpfsee syscalls --count-only"),
            *("beside bpfsee syscalls", "beside syscount -L"),
        ],
    ),
    "read": (
        "A 1-byte read of a file",
        ["bpfsee syscalls", "bpfsee syscalls --by fd", "bpfsee syscalls --stacks", "strace -c"],
    ),
    "malloc": ("A malloc and free, 14 frames deep", [*_LEAKS, "bpftrace, malloc"]),
    "write": ("A write that isn't faulted", _FAULTS),
    "process": ("A fork and exec", [name for name in _FAMILIES if name != "syscount -L"]),
}
_MODES = [
    "calls -p",
    "calls --max-overhead 0 -p",
    "calls --sample -p",
    "syscalls -p",
    "syscalls --by fd -p",
    "leaks -p",
    "leaks --max-overhead 0 -p",
    "calls --cgroup",
    "syscalls --cgroup",
    "leaks --cgroup",
]
_SERVERS = {"redis-server": servers.redis, "nginx": servers.nginx, "memcached": servers.memcached}


@dataclass
class Bench:
    scratch: Path
    tools: dict[str, Tool]
    rounds: int
    pattern: str

    def compare(self, names: list[str], command: Command, label: str = "") -> dict[str, Figures]:
        """Seconds and peak MB, or the number that the command prints after `label`."""

        def measure(name: str) -> tuple[float, ...]:
            sample = self.tools[name](command)
            return (sample.number_after(label),) if label else sample[:2]

        chosen = ["untraced", *(name for name in names if self.pattern in name)]
        return medians({name: functools.partial(measure, name) for name in chosen}, self.rounds)


def start_up(bench: Bench) -> Iterator[Table]:
    quiet = bench.compare(_FAMILIES, ["/bin/true"])
    with contextlib.ExitStack() as crowd:
        for _ in range(300):
            crowd.enter_context(background(["sleep", "600"]))
        crowded = bench.compare(_FAMILIES, ["/bin/true"])
    rows = [
        [name, _cell(quiet[name], _ms), _cell(crowded[name], _ms), _cell(quiet[name], _mb)]
        for name in quiet
    ]
    header = ["Tool", "Wall time", "Beside 300 idle processes", "Peak memory"]
    yield "Running `true`, from start to report", [header, *rows[1:]]


def events(bench: Bench) -> Iterator[Table]:
    for event, (title, names) in _EVENTS.items():
        yield added_costs(bench, event, title, names)


def added_costs(bench: Bench, event: str, title: str, names: list[str]) -> Table:
    costs = bench.compare(names, [bench.scratch / "events", event], "cost")
    base = float(costs.pop("untraced")[0])
    added = {n: c if isinstance(c, str) else (c[0] - base,) for n, c in costs.items()}
    ours = next(iter(added.values()), "")
    rows = [
        [name, _cell(cost, lambda each: _ns(each[0])), _ratio(cost, ours)]
        for name, cost in added.items()
    ]
    return f"{title}: {_ns(base)} untraced", [["Tool", "Adds", "To the first row"], *rows]


def real_programs(bench: Bench, is_large: bool) -> Iterator[Table]:
    commands = programs(bench.scratch, is_large)
    names = [name for name in _FAMILIES if name != "syscount -L"]  # it follows no children
    figures = [bench.compare(names, command) for command in commands.values()]
    size = "Large" if is_large else "Small"
    for title, show in (("wall time in seconds", _seconds), ("peak memory", _mb))[: 1 + is_large]:
        rows = [[name, *(_cell(each[name], show) for each in figures)] for name in figures[0]]
        yield f"{size} runs: {title}", [["Tool", *commands], *rows]


def throughput(bench: Bench) -> Iterator[Table]:
    modes, columns = [mode for mode in _MODES if bench.pattern in f"bpfsee {mode}"], []
    for start in _SERVERS.values():
        with start(bench.scratch) as server, servers.own_cgroup(server) as cgroup:
            cases = {mode: functools.partial(_share_kept, server, cgroup, mode) for mode in modes}
            shares = medians(cases, bench.rounds)
        columns.append([_cell(shares[mode], lambda each: f"{each[0]:.0%}") for mode in modes])
    rows = [[f"bpfsee {mode}", *cells] for mode, *cells in zip(modes, *columns, strict=True)]
    yield "Throughput kept while attached", [["Mode", *_SERVERS], *rows]


def reports(bench: Bench) -> Iterator[Table]:
    heap, saved = build("heap", bench.scratch), bench.scratch / "result.json"

    def scan(shape: str) -> tuple[float, ...]:
        whole, bare = (
            run([*BPFSEE, "leaks", *how, "--", heap, shape]) for how in ([], ["--no-scan"])
        )
        return whole.seconds, whole.peak_mb, whole.seconds - bare.seconds

    def trial() -> tuple[float, ...]:
        command = ["sort", __file__]
        run(["sh", "-c", '"$@" || true', "-", *BPFSEE, "hunt", "-o", saved, "-j1", "--", *command])
        result = json.loads(saved.read_text())
        return (result["wall_ns"] / 1e9 / result["runs"] - run(command).seconds,)

    def render(format: str) -> tuple[float, ...]:
        return run([*BPFSEE, "report", saved, "--format", format, "-o", os.devnull])[:2]

    shapes = medians(
        {s: functools.partial(scan, s) for s in ("array", "tree", "list")}, bench.rounds
    )
    rows = [
        [shape, *(_cell(each, show) for show in (_seconds, lambda f: _seconds(f[2:]), _mb))]
        for shape, each in shapes.items()
    ]
    yield (
        "`leaks` on a million blocks, in seconds",
        [["Shape", "In all", "Scan", "Peak memory"], *rows],
    )
    added = medians({"trial": trial}, bench.rounds)["trial"]
    yield "`hunt` on `sort`", [["A trial adds"], [_cell(added, _ms)]]
    compiler = programs(bench.scratch / "private", is_large=True)["g++"]
    run([*BPFSEE, "leaks", "-o", saved, "--", *compiler])
    formats = ("table", "json", "csv", "html", "folded", "pprof", "prometheus")
    times = medians({each: functools.partial(render, each) for each in formats}, bench.rounds)
    title = f"`report` on the {len(json.loads(saved.read_text())['sites']):,} leak sites of g++"
    yield title, [list(times), [_cell(each, _ms) for each in times.values()]]


SUITES: dict[str, Callable[[Bench], Iterator[Table]]] = {
    "start": start_up,
    "events": events,
    "small": functools.partial(real_programs, is_large=False),
    "large": functools.partial(real_programs, is_large=True),
    "servers": throughput,
    "following": following,
    "reports": reports,
}


def _share_kept(server: servers.Server, cgroup: Path, mode: str) -> tuple[float, ...]:
    """Against the run just before, as a machine's speed drifts."""
    target = [str(server.pid), "--children"] if mode.endswith("-p") else [str(cgroup)]
    untraced = server.requests()
    with background([*BPFSEE, *mode.split(), *target], b"tracing"):
        if mode in ("calls -p", "calls --cgroup"):
            server.requests()  # meanwhile it lifts its hottest probes
        return (server.requests() / untraced,)


def _cell(figures: Figures, show: Callable[[tuple[float, ...]], str]) -> str:
    return figures if isinstance(figures, str) else show(figures)


def _ratio(figures: Figures, base: Figures) -> str:
    if isinstance(figures, str) or isinstance(base, str):
        return ""
    return f"{figures[0] / base[0]:,.2f}"


def _ns(ns: float) -> str:
    if abs(ns) < 1000:
        return f"{ns:.1f} ns" if abs(ns) < 20 else f"{ns:.0f} ns"
    return f"{ns / 1e3:.3g} µs" if ns < 1e6 else f"{ns / 1e6:.3g} ms"


def _seconds(figures: tuple[float, ...]) -> str:
    return f"{figures[0]:.2f}" if figures[0] >= 0.1 else f"{figures[0]:.3f}"


def _ms(figures: tuple[float, ...]) -> str:
    return f"{figures[0] * 1e3:.0f} ms" if figures[0] >= 0.01 else f"{figures[0] * 1e3:.1f} ms"


def _mb(figures: tuple[float, ...]) -> str:
    return f"{figures[1]:.0f} MB"
