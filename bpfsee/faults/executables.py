"""Tells from an executable what keeps the shim from reaching it."""

import os
import stat
from contextlib import suppress

from bpfsee.binaries.files import open_regular
from bpfsee.processes.launch import caller_environment

_MAX_INTERPRETERS = 4
_INTERPRETER = 3  # PT_INTERP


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
    """Reads only the headers: a command waits for this, and `Elf` is slow to import."""
    from bpfsee.binaries.headers import ElfError, read_headers

    with suppress(ElfError), open(open_regular(path), "rb") as file:
        headers = read_headers(file.fileno(), path).programs
        named = next((each for each in headers if each.type == _INTERPRETER), None)
        if named is None:  # The loader itself can be run as a command.
            is_loader = os.path.basename(os.path.realpath(path)).startswith(("ld-linux", "ld-2."))
            return None if is_loader else "is statically linked"
        if b"musl" in os.pread(file.fileno(), min(named.filesz, 4096), named.offset):
            return "is linked to musl"
    return None
