"""The result of `bpfsee fault`."""

from dataclasses import dataclass, field
from typing import ClassVar

from bpfsee.results.common import Result, Stack


@dataclass(kw_only=True, slots=True)
class FunctionFaults:
    name: str
    calls: int
    injected: int  # the sum of the next three
    shortened: int = 0
    failed: int = 0
    quirks: int = 0
    left_whole: dict[str, int] = field(default_factory=dict)  # by reason


@dataclass(kw_only=True, slots=True)
class Injection:
    """Where a single fault struck."""

    function: str
    errno: str | None = None
    path: str | None = None
    stack: Stack = ()


@dataclass(kw_only=True, slots=True)
class FaultResult(Result):
    kind: ClassVar[str] = "fault"

    seed: int = 0
    injected: int = 0
    stdout_full: bool = False
    functions: list[FunctionFaults] = field(default_factory=list)
    injections: list[Injection] = field(default_factory=list)
    replay: list[str] = field(default_factory=list)  # the arguments of bpfsee that repeat the run
