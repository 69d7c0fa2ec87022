"""Explains why a program ran without the shim."""

import os
import stat
from collections import Counter
from contextlib import suppress

from bpfsee.binaries.files import open_regular
from bpfsee.errors import BpfseeError
from bpfsee.faults.state import SharedState
from bpfsee.processes.launch import caller_environment
from bpfsee.results.common import Gap

_MAX_INTERPRETERS = 4


class ShimNotLoadedError(BpfseeError):
    def __init__(self, command: str) -> None:
        reason = obstacle(command) or "ended before the shim could start, or couldn't read it"
        super().__init__(
            f"the shim didn't load, so nothing was injected: {command!r} {reason}. "
            "Faults need a program that is dynamically linked to glibc, and not setuid."
        )


def obstacle(command: str, depth: int = 0) -> str | None:
    """What keeps a preload out of the program, to follow its name in a sentence."""
    import shutil

    path = shutil.which(command, path=caller_environment().get("PATH")) or command
    with suppress(OSError):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_mode & (stat.S_ISUID | stat.S_ISGID):
            return f"is {'setuid' if status.st_mode & stat.S_ISUID else 'setgid'}"
        with suppress(OSError):
            if os.getxattr(path, "security.capability"):
                return "has file capabilities, which the loader treats as setuid"
        with open(open_regular(path), "rb") as file:
            start = file.readline(256)
        if start.startswith(b"#!") and start[2:].split() and depth < _MAX_INTERPRETERS:
            interpreter = os.fsdecode(start[2:].split()[0])
            reason = obstacle(interpreter, depth + 1)
            return reason and f"is run by {interpreter!r}, which {reason}"
        return "is a 32-bit program" if start.startswith(b"\x7fELF\1") else _linking(path)
    return None


def _linking(path: str) -> str | None:
    from bpfsee.binaries.elf import ElfError, open_elf

    with suppress(ElfError):
        interpreter = open_elf(path).interpreter
        if interpreter is None:
            return "is statically linked"
        if "musl" in interpreter:
            return "is linked to musl"
    return None


def escape_gaps(state: SharedState, command: str) -> list[Gap]:
    totals = state.totals()
    starts = Counter(state.starts())
    if not totals.command_loaded:
        starts[command, False] += 1
    gaps = []
    for (path, passed_on), count in starts.items():
        reason = obstacle(path)
        if reason or not passed_on:
            reason = reason or "ended before the shim could start, or couldn't reach it"
            cause = f"a program ran without the shim: {path} {reason}"
            gaps.append(Gap(cause, count, "It got no faults."))
    if totals.starts_unrecorded:
        cause = "further programs were started, and may have run without the shim"
        gaps.append(Gap(cause, totals.starts_unrecorded, ""))
    if totals.pids_dropped:
        cause = "processes started while too many others ran, and may still be running"
        gaps.append(Gap(cause, totals.pids_dropped, ""))
    return gaps
