"""Keeps the stacks that the supervisor has walked, and names them for a report."""

from typing import Any

from bpfsee.analysis.syscalls.records import NamedStacks
from bpfsee.binaries.layout_server import LayoutServer
from bpfsee.binaries.namer import Namer, WalkedStack
from bpfsee.engines.ptrace.exchange import Answer
from bpfsee.results.common import Result
from bpfsee.results.gaps import Gaps


class Stacks:
    def __init__(self, gaps: Gaps) -> None:
        self.server = LayoutServer(gaps)
        self._namer = Namer()
        self._walked: dict[int, tuple[bytes, bool]] = {}

    def receive(self, answer: Answer) -> None:
        for head, frames in answer.headed("STACKS", "stack_head"):
            self._walked[head.key] = frames, bool(head.is_whole)

    def named(self, keys: set[int]) -> NamedStacks:
        walked = {key: self._walked.get(key, (b"", False)) for key in keys}
        return self._namer.name_all(
            {
                key: WalkedStack(self.server.places(raw), whole)
                for key, (raw, whole) in walked.items()
            }
        )

    def add_gaps_to(self, result: Result, statistics: Any) -> None:
        gaps = Gaps()
        if count := statistics.unstored_stacks:
            cause = "stacks were not recorded, as their table was full"
            gaps.add(cause, "Raise --max-stacks.", count=count)
        if count := statistics.unguided_stacks:
            cause = "stacks are cut, as bpfsee was stopped or too slow to read new code"
            gaps.add(cause, "A second run reads it from the cache.", count=count, incomplete=False)
        if count := statistics.short_timed_calls:
            cause = "calls returned while bpfsee read new code, so their times are lower bounds"
            gaps.add(cause, "As root, bpfsee needs no ptrace.", count=count, incomplete=False)
        gaps.add_to(result)
        self._namer.add_gaps_to(result)

    def close(self) -> None:
        self.server.close()
        self._namer.close()
