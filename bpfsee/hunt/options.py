"""What the user chooses about a hunt."""

from dataclasses import dataclass, field
from typing import Literal

from bpfsee.processes.selection import ProcessFilter


@dataclass(frozen=True, kw_only=True)
class HuntOptions:
    only: Literal["short", "fail"] | None = None
    watch: tuple[str, ...] = ()  # files and folders that are part of the result
    check: str | None = None  # a shell command whose verdict stands in for stdout
    setup: str | None = None  # a shell command that runs before each run
    timeout: float | None = None  # for one run; by default, from the clean runs
    budget: float | None = None  # for the whole hunt
    jobs: int = 1
    mixes: int = 20
    seed: int = 1  # of the mixes
    leaks: bool = False
    engine: str | None = None  # as in FaultPlan
    processes: ProcessFilter = field(default_factory=ProcessFilter)
