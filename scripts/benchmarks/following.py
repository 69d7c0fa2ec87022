"""What following processes costs: in a launched command, and in a server that forks."""

import contextlib
import functools
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.running import background, medians, run
from benchmarks.tables import Bench, Table
from benchmarks.tools import BPFSEE, build

_LAUNCHED = ["bpfsee calls", "bpfsee leaks", "bpfsee syscalls --stacks"]


def following(bench: Bench) -> Iterator[Table]:
    command = [bench.scratch / "events", "process"]
    quiet = bench.compare(_LAUNCHED, command, "cost")
    with contextlib.ExitStack() as crowd:
        for _ in range(300):
            crowd.enter_context(background(["sleep", "600"]))
        crowded = bench.compare(_LAUNCHED, command, "cost")
    rows = [
        [name, *(f"{(costs[name][0] - costs['untraced'][0]) / 1e6:.1f} ms" for costs in both)]
        for both in [(quiet, crowded)]
        for name in list(quiet)[1:]
    ]
    yield "Added to a fork and exec", [["Tool", "Alone", "Beside 300 idle processes"], *rows]

    server = build("forking", bench.scratch)
    steps = run([server, "0"]).number_after("steps")
    cases = {
        tool: functools.partial(_worker_ms, server, steps, tool) for tool in ("", "calls", "leaks")
    }
    times = medians(cases, bench.rounds)
    rows = [
        [f"{tool} -p" if tool else "untraced", f"{ms:.1f} ms", f"{ms / times[''][0]:.2f}"]
        for tool, (ms,) in times.items()
    ]
    yield "The life of a forked worker", [["Tool", "Median", "To untraced"], *rows]


def _worker_ms(server: Path, steps: float, tool: str) -> tuple[float]:
    with subprocess.Popen([server, f"{steps:.0f}"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        tracer = background([*BPFSEE, tool, "-p", str(process.pid)], b"tracing")
        with tracer if tool else contextlib.nullcontext():
            process.send_signal(signal.SIGUSR1)
            return (float(process.stdout.read().split()[-1]),)
