"""A line for every syscall number, with its count: for scripts written for older tools."""

from collections import Counter

from bpfsee.reporters.document import View
from bpfsee.results.syscalls import SyscallsResult


def render(result: SyscallsResult, view: View) -> bytes:
    counts = Counter[int]()
    for row in result.syscalls:
        counts[row.nr] += row.calls
    return b"".join(b"%d\t%d\n" % entry for entry in sorted(counts.items()) if entry[1])
