"""Says which programs and calls the faults couldn't reach, and why."""

from collections import Counter

from bpfsee.errors import BpfseeError
from bpfsee.faults.executables import obstacle
from bpfsee.faults.state import SharedState
from bpfsee.results.common import Gap

_BLIND_SPOTS = {
    "sandbox": (
        "processes limited their system calls with seccomp",
        "Descriptors that they opened later were left whole, and programs that they ran got no "
        "faults.",
    ),
    "libc_unchanged": (
        "processes didn't let the shim reach the reads and writes inside libc",
        "A policy that forbids writable code has this effect. --stdout-full still reaches printf.",
    ),
    "own_allocator": (
        "programs have an allocator of their own built in, so their allocations weren't failed",
        "A build that is dynamically linked to glibc's malloc can have them failed.",
    ),
    "plugin_allocator": (
        "plugins were loaded by dlmopen, where only system calls can be faulted",
        "Their allocations weren't failed.",
    ),
    "plugin_constructor": (
        "plugins that were loaded by dlmopen or with RTLD_DEEPBIND have constructors",
        "Those ran without faults.",
    ),
    "named_calls": (
        "programs ran without the supervisor, which alone can fail a system call by name",
        "It can't trace a program that bpfsee or a debugger traces.",
    ),
}


class NothingReachedError(BpfseeError):
    def __init__(self, command: str) -> None:
        reason = obstacle(command) or "ended before the shim could start, or couldn't read it"
        super().__init__(f"nothing was injected, as faults can't reach {command!r}: it {reason}.")


def unreached_gaps(state: SharedState, command: str) -> list[Gap]:
    totals = state.totals()
    starts = Counter(state.starts())
    if not totals.command_loaded:
        starts[command, False] += 1
    gaps = []
    for (path, passed_on), count in starts.items():
        reason = obstacle(path)
        if reason or not passed_on:
            reason = reason or "ended before the shim could start, or couldn't reach it"
            gaps.append(Gap(f"a program ran without faults: {path} {reason}", count, ""))
    for spot, count in state.blind_spots().items():
        cause, advice = _BLIND_SPOTS[spot]
        gaps.append(Gap(cause, count, advice))
    if totals.starts_unrecorded:
        cause = "further programs were started, and may have run without faults"
        gaps.append(Gap(cause, totals.starts_unrecorded, ""))
    if totals.pids_dropped:
        cause = "processes started while too many others ran, and may still be running"
        gaps.append(Gap(cause, totals.pids_dropped, ""))
    return gaps
