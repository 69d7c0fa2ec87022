"""What large programs cost before their first event: unwind rules, probe sites and names."""

from collections.abc import Iterator

from benchmarks.running import Command, medians, run
from benchmarks.tables import Bench, Table
from benchmarks.tools import BPFSEE

_PROGRAMS = (["chromium", "--version"], ["node", "--version"])
_EMPTY_CACHE = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o mode=700 none "$0" && exec "$@"']


def large_programs(bench: Bench) -> Iterator[Table]:
    rows = [["Command", "With empty caches (one run)", "Again"]]
    for program in _PROGRAMS:
        command: Command = [*BPFSEE, "leaks", "--", *program]
        warm = medians({"warm": lambda command=command: run(command)[:2]}, bench.rounds)["warm"]
        cold = run([*_EMPTY_CACHE, "/var/cache/bpfsee", *command])[:2]
        rows.append([" ".join(program), _cell(cold), _cell(warm)])
    yield "`leaks` on a large program, from start to report", rows


def _cell(figures: tuple[float, ...] | str) -> str:
    return figures if isinstance(figures, str) else f"{figures[0]:.1f} s, {figures[1]:.0f} MB"
