"""The kinds of result, and what can be done with each.

A kind named K has its class in `bpfsee.results.K`, and its layout for tables and pages in
`bpfsee.reporters.layouts.K`. This module is light enough for `--help`.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    class_name: str
    formats: tuple[str, ...]
    sort_keys: tuple[str, ...] = ()


GENERAL = ("table", "json", "csv", "html")
TRACING = (*GENERAL, "folded", "pprof", "prometheus")

KINDS = {
    "calls": Kind("CallsResult", TRACING, ("time", "calls", "mean", "bytes", "name")),
    "syscalls": Kind(
        "SyscallsResult",
        (*TRACING, "sctracer"),
        ("time", "calls", "errors", "mean", "max", "bytes", "name"),
    ),
    "leaks": Kind("LeaksResult", (*TRACING, "leakcount"), ("bytes", "blocks")),
    "fault": Kind("FaultResult", GENERAL),
    "hunt": Kind("HuntResult", GENERAL),
}
