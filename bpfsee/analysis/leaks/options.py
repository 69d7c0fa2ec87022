"""What `bpfsee leaks` is asked for."""

from dataclasses import dataclass, replace

from bpfsee.analysis.leaks.pools import without_pools
from bpfsee.analysis.limits import MAX_BLOCKS, MAX_PAUSE_SECONDS, MAX_ROWS, MAX_STACKS
from bpfsee.analysis.options import TraceOptions
from bpfsee.processes.target import Target
from bpfsee.results.leaks import FailOn, LeaksResult


@dataclass(frozen=True, kw_only=True)
class LeaksOptions(TraceOptions[LeaksResult]):
    kind = LeaksResult.kind

    suppressions: tuple[str, ...] = ()  # files
    fail_on: tuple[FailOn, ...] = ()
    scan: bool = True
    keep_pools: bool = False
    max_pause: float = MAX_PAUSE_SECONDS  # of a process that goes on running
    max_overhead: float | None = None  # percent; by default 10 for running processes, else none
    max_blocks: int = MAX_BLOCKS
    max_stacks: int = MAX_STACKS
    max_rows: int = MAX_ROWS
    live: bool = False  # results are wanted while the trace runs

    def prepare(self, target: Target) -> Target:
        if not target.launch or self.keep_pools:
            return target
        return replace(target, launch=without_pools(target.launch))
