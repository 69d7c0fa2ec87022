"""What a system call costs in each engine: beside strace, syscount and an empty pair of hooks."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.running import Command, Sample, background, run
from benchmarks.tables import Bench, Table, added_costs
from benchmarks.tools import BPFSEE, Tool, prefixed

_STRACE = ["strace", "-f", "-c", "-o", os.devnull]
_PTRACE = [*BPFSEE, "syscalls", "--engine", "ptrace"]
_EMPTY_HOOKS = [sys.executable, str(Path(__file__).with_name("empty_hooks.py"))]


def probes(bench: Bench) -> Iterator[Table]:
    through_perf = ["env", "BPFSEE_PERF_TRACEPOINTS=1", *BPFSEE, "syscalls", "--"]
    tools = {
        "syscount -L": bench.tools["syscount -L"],
        "bpfsee syscalls": bench.tools["bpfsee syscalls"],
        "bpfsee syscalls --slower-than 1s": prefixed(*BPFSEE, "syscalls", "--slower-than=1s", "--"),
        "two empty hooks": _beside_hooks("raw"),
        "two hooks that read the clock": _beside_hooks("raw", "clock"),
        "bpfsee syscalls, through perf events": prefixed(*through_perf),
        "two hooks that read the clock, through perf events": _beside_hooks("perf", "clock"),
    }
    yield _compare(bench, "A system call under the probes", "syscall", tools)


def ptrace(bench: Bench) -> Iterator[Table]:
    tools = {
        "strace -fc": prefixed(*_STRACE),
        "bpfsee syscalls --engine ptrace": prefixed(*_PTRACE, "--"),
        "bpfsee syscalls --engine ptrace --by fd": prefixed(*_PTRACE, "--by=fd", "--"),
        "bpfsee syscalls --engine ptrace --stacks": prefixed(*_PTRACE, "--stacks", "--"),
        "bpfsee syscalls --engine ptrace -e fsync": prefixed(*_PTRACE, "-e", "fsync", "--"),
        "strace -fc -e fsync": prefixed(*_STRACE, "-e", "fsync"),
        "strace -fc -e fsync --seccomp-bpf": prefixed(*_STRACE, "-e", "fsync", "--seccomp-bpf"),
    }
    yield _compare(bench, "A 1-byte read under ptrace", "read", tools)


def _compare(bench: Bench, title: str, event: str, tools: dict[str, Tool]) -> Table:
    bench.tools |= tools
    return added_costs(bench, event, title, list(tools))


def _beside_hooks(*arguments: str) -> Tool:
    def measure(command: Command) -> Sample:
        with background([*_EMPTY_HOOKS, *arguments], b"attached"):
            return run(command)

    return measure
