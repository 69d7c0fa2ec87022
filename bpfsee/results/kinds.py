"""The kinds of result, and what can be done with each.

A kind named K has its class in `bpfsee.results.K`, and its layout for tables and pages in
`bpfsee.reporters.layouts.K`. This module is light enough for `--help`.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    class_name: str
    required: tuple[str, ...]  # the fields that a saved result must have
    formats: tuple[str, ...]
    sort_keys: tuple[str, ...] = ()


GENERAL = ("table", "json", "csv", "html")
TRACING = (*GENERAL, "folded", "pprof", "prometheus")
FOR_CI = ("junit", "sarif")

KINDS = {
    "calls": Kind(
        "CallsResult", ("functions",), TRACING, ("time", "calls", "mean", "bytes", "name")
    ),
    "syscalls": Kind(
        "SyscallsResult",
        ("syscalls",),
        (*TRACING, "sctracer"),
        ("time", "calls", "errors", "mean", "max", "bytes", "name"),
    ),
    "leaks": Kind(
        "LeaksResult",
        ("totals", "sites"),
        (*TRACING, *FOR_CI, "suppressions", "leakcount"),
        ("bytes", "blocks", "peak", "allocations", "allocated", "temporary"),
    ),
    "heap": Kind("HeapResult", ("regions", "totals", "groups"), GENERAL, ("bytes", "blocks")),
    "fault": Kind("FaultResult", ("functions",), GENERAL),
    "hunt": Kind("HuntResult", ("findings",), (*GENERAL, *FOR_CI)),
}

# A diff is written like a result, but never read back.
OUTPUTS = {**KINDS, "diff": Kind("Diff", (), GENERAL)}
