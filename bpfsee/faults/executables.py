"""Tells from an executable what keeps the shim from reaching it, or all of its calls."""

import os
import re
import stat
from contextlib import suppress

from bpfsee.binaries.files import open_regular
from bpfsee.faults import catalog
from bpfsee.linux import SYSCALLS
from bpfsee.processes.launch import caller_environment

_MAX_INTERPRETERS = 4
_LOADED, _INTERPRETER, _EXECUTABLE = 1, 3, 1  # PT_LOAD, PT_INTERP and PF_X
# A debugger or a sanitizer needs ptrace itself, and its raw calls are its runtime's own.
_TRACES_OTHERS = re.compile(rb"\0(ptrace\0|__sanitizer_)")
_NAMES_BYTES = 2 << 20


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


def needs_supervisor(path: str) -> bool:
    reason = obstacle(path)
    return reason.endswith(("statically linked", "musl")) if reason else makes_raw_calls(path)


def makes_raw_calls(path: str) -> bool:
    """Returns whether a program has instructions of its own for calls that can be faulted."""
    from bpfsee.binaries import cache
    from bpfsee.binaries.headers import ElfError

    with suppress(OSError, ElfError), open(open_regular(path), "rb") as file:
        status = os.fstat(file.fileno())
        key = f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_ctime_ns}"
        return bool(cache.cached("raw-calls", key, lambda: b"y" * _scan(file.fileno(), path)))
    return False


def _scan(fd: int, path: str) -> bool:
    from bpfsee.arch import raw_calls
    from bpfsee.binaries.headers import read_headers

    segments = [each for each in read_headers(fd, path).programs if each.type == _LOADED]
    if _TRACES_OTHERS.search(os.pread(fd, _NAMES_BYTES, 0)):
        return False
    wanted = {None, *(SYSCALLS[name] for name in catalog.BY_NAME if name in SYSCALLS)}
    size = os.fstat(fd).st_size
    return any(
        not wanted.isdisjoint(
            raw_calls.numbers_in(os.pread(fd, min(code.filesz, size), code.offset))
        )
        for code in segments
        if code.flags & _EXECUTABLE and code.offset < size
    )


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
