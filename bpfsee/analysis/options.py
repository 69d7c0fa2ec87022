"""What the options of `calls`, `leaks` and `syscalls` have in common."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from bpfsee.results.common import Result

R = TypeVar("R", bound=Result)


@dataclass(frozen=True, kw_only=True)
class TraceOptions(Generic[R]):
    """`R` is the kind of result that a trace with these options gives."""

    engine: str | None = None  # by default, engines/choice.py picks one
