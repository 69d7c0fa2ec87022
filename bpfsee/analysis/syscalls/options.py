"""What `bpfsee syscalls` is asked for."""

from collections.abc import Callable
from dataclasses import dataclass

from bpfsee.analysis.limits import MAX_ROWS, MAX_STACKS
from bpfsee.analysis.options import TraceOptions
from bpfsee.errors import UsageError
from bpfsee.results.syscalls import SingleCall, SyscallsResult


@dataclass(frozen=True, kw_only=True)
class SyscallsOptions(TraceOptions[SyscallsResult]):
    kind = SyscallsResult.kind

    syscalls: tuple[str, ...] = ()  # names, globs, numbers and classes; by default, all
    failed: bool = False
    by_process: bool = False
    by_thread: bool = False
    by_fd: bool = False
    by_path: bool = False
    stacks: bool = False
    histogram: bool = False
    count_only: bool = False
    slower_than: float | None = None  # seconds
    on_slow_call: Callable[[SingleCall], None] | None = None  # gets each, without its stack
    max_overhead: float | None = None  # percent
    max_rows: int = MAX_ROWS
    max_stacks: int = MAX_STACKS

    def __post_init__(self) -> None:
        if self.histogram and self.count_only:
            raise UsageError("--hist needs the times that --count-only skips.")
        if self.slower_than is not None and self.count_only:
            raise UsageError("--slower-than needs the times that --count-only skips.")
        if self.slower_than is not None and not 0 <= self.slower_than <= 1e8:
            raise UsageError(f"--slower-than can't be {self.slower_than:g} seconds.")
        if self.syscalls:
            from bpfsee.analysis.syscalls.choice import Choice

            Choice(self.syscalls)  # a mistake is refused before sudo asks for a password

    @property
    def slower_than_ns(self) -> int | None:
        return None if self.slower_than is None else round(self.slower_than * 1e9)

    @property
    def lists_paths(self) -> bool:
        return self.by_path or self.failed

    @property
    def walks_stacks(self) -> bool:
        return self.stacks or self.slower_than is not None
