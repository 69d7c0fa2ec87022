"""What `bpfsee syscalls` is asked for."""

from dataclasses import dataclass

from bpfsee.analysis.limits import MAX_ROWS, MAX_STACKS
from bpfsee.analysis.options import TraceOptions
from bpfsee.errors import UsageError
from bpfsee.results.syscalls import SyscallsResult


@dataclass(frozen=True, kw_only=True)
class SyscallsOptions(TraceOptions[SyscallsResult]):
    syscalls: tuple[str, ...] = ()  # names, globs, numbers and classes; by default, all
    failed: bool = False
    by_process: bool = False
    by_thread: bool = False
    by_fd: bool = False
    stacks: bool = False
    histogram: bool = False
    count_only: bool = False
    max_overhead: float | None = None  # percent
    max_rows: int = MAX_ROWS
    max_stacks: int = MAX_STACKS

    def __post_init__(self) -> None:
        if self.histogram and self.count_only:
            raise UsageError("--hist needs the times that --count-only skips.")
        if self.syscalls:
            from bpfsee.analysis.syscalls.choice import Choice

            Choice(self.syscalls)  # a mistake is refused before sudo asks for a password
