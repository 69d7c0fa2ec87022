"""What a call costs that could be faulted and isn't: under the shim, and under the supervisor."""

import json
import os
from collections.abc import Iterator

from benchmarks.running import run
from benchmarks.tables import Bench, Table, added_costs
from benchmarks.tools import BPFSEE, prefixed

_NEVER = "4000000000"
_STRACE = ["strace", "-f", "-o", os.devnull, "-e", "inject=write:error=EIO:when=65535"]
_STATIC_WRITER = """
#include <stdio.h>
#include <time.h>
#include <unistd.h>
#include <fcntl.h>
int main(int count, char **words) {
    struct timespec began, ended;
    int fd = open("/dev/null", O_WRONLY), calls = 10000;
    clock_gettime(CLOCK_MONOTONIC, &began);
    for (int left = calls; left--;)
        count > 1 ? getppid() : write(fd, words, 1);
    clock_gettime(CLOCK_MONOTONIC, &ended);
    long ns = (ended.tv_sec - began.tv_sec) * 1000000000 + ended.tv_nsec - began.tv_nsec;
    return printf("cost %ld\\n", ns / calls) < 0;
}
"""


def faults(bench: Bench) -> Iterator[Table]:
    for event, title in (("write", "A write"), ("process", "A fork and exec")):
        yield added_costs(bench, event, f"{title} under the shim", ["bpfsee fault", "fiu-run -x"])

    source, static = bench.scratch / "writer.c", bench.scratch / "writer"
    source.write_text(_STATIC_WRITER)
    run(["gcc", "-O2", "-static", "-o", static, source])
    tools = {
        "bpfsee fault, supervised": prefixed(
            *BPFSEE, "fault", "--fail", f"write:nth={_NEVER}", "--"
        ),
        "strace -f -e inject": prefixed(*_STRACE),
    }
    bench.tools |= tools
    columns = [bench.compare(list(tools), [static, *more], "cost") for more in ([], ["other"])]
    rows = [[name, *(_microseconds(each[name]) for each in columns)] for name in columns[0]]
    yield "A call in a static program", [["Tool", "A write", "One that isn't faulted"], *rows]

    saved = bench.scratch / "hunt.json"
    rows = []
    for name, command in (("sort", ["sort", __file__]), ("ldconfig", ["/sbin/ldconfig", "-V"])):
        for _ in ("to fill the caches", "to measure"):
            run(["sh", "-c", '"$@" || true', "-", *BPFSEE, "hunt", "-o", saved, "--", *command])
        result = json.loads(saved.read_text())
        rows.append([name, f"{result['wall_ns'] / result['runs'] / 1e6:.1f} ms"])
    yield "A hunt, dynamic and static", [["Program", "A trial takes"], *rows]


def _microseconds(figures: tuple[float, ...] | str) -> str:
    return figures if isinstance(figures, str) else f"{figures[0] / 1e3:.2f} µs"
