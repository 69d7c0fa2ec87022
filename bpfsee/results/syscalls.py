"""The result of `bpfsee syscalls`."""

from dataclasses import dataclass, field
from typing import ClassVar

from bpfsee.results.common import Bucket, CallSite, Result


@dataclass(kw_only=True, slots=True)
class SyscallRow:
    name: str
    nr: int
    abi: str
    calls: int
    errors: dict[str, int] = field(default_factory=dict)
    total_ns: int | None = None  # None with --count-only
    max_ns: int | None = None
    blocked: int = 0  # calls still in the kernel at the end
    blocked_ns: int = 0  # their time so far, which total_ns includes
    histogram: list[Bucket] = field(default_factory=list)
    callers: list[CallSite] = field(default_factory=list)
    pid: int | None = None
    tid: int | None = None
    comm: str | None = None


@dataclass(kw_only=True, slots=True)
class DescriptorRow:
    name: str
    calls: int = 0
    reads: int = 0
    writes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    total_ns: int | None = None
    pid: int | None = None
    comm: str | None = None


@dataclass(kw_only=True, slots=True)
class SyscallsResult(Result):
    kind: ClassVar[str] = "syscalls"

    syscalls: list[SyscallRow] = field(default_factory=list)
    descriptors: list[DescriptorRow] = field(default_factory=list)
