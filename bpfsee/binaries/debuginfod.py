"""Fetches debug files from the servers in the caller's DEBUGINFOD_URLS, with elfutils' client."""

import contextlib
import ctypes
import errno
import json
import os
import pwd

from bpfsee.binaries.elf import Elf, ElfError, open_elf
from bpfsee.binaries.worker import WorkerError, run_isolated
from bpfsee.processes import caller
from bpfsee.processes.privileges import as_caller

_LIBRARY = "libdebuginfod.so.1"
_SILENT_SECONDS = "10"  # The client would wait 90 for a server that sends nothing.


class Debuginfod:
    """After a failure it asks no more, so that a dead server delays a report only once."""

    def __init__(self) -> None:
        self.trouble: str | None = None

    def fetch(self, build_id: str | None) -> Elf | None:
        origin = caller.current()
        variables = caller.variables_of(origin.environment)
        if not build_id or self.trouble or not variables.get("DEBUGINFOD_URLS", "").strip():
            return None
        try:
            answer = run_isolated(lambda: json.dumps(_ask(build_id, origin, variables)).encode())
            path, self.trouble = json.loads(answer)
            found = _open_downloaded(path) if path else None
        except WorkerError:
            self.trouble, found = "the download took too long", None
        except (OSError, ElfError):
            return None  # What the server sent is no debug file.
        return found if found and found.build_id == build_id else None


def _ask(
    build_id: str, origin: caller.Caller, variables: dict[str, str]
) -> tuple[str | None, str | None]:
    """Runs as the calling user, whose cache gdb shares. Gives a path, or what went wrong."""
    try:
        client = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None, f"{_LIBRARY} is missing (libdebuginfod1 on Debian)"
    if user := origin.identity:
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)
        if origin.sudo_environment:
            with contextlib.suppress(KeyError):
                variables["HOME"] = pwd.getpwuid(user.uid).pw_dir
    os.environ.clear()
    os.environ.update({"DEBUGINFOD_TIMEOUT": _SILENT_SECONDS, **variables})
    for talkative in ("DEBUGINFOD_PROGRESS", "DEBUGINFOD_VERBOSE"):  # A worker has no stderr.
        os.environ.pop(talkative, None)
    client.debuginfod_begin.restype = ctypes.c_void_p
    session, path = ctypes.c_void_p(client.debuginfod_begin()), ctypes.c_char_p()
    outcome = client.debuginfod_find_debuginfo(session, build_id.encode(), 0, ctypes.byref(path))
    if outcome >= 0 and path.value:
        return os.path.abspath(os.fsdecode(path.value)), None
    return None, None if outcome == -errno.ENOENT else os.strerror(-outcome)


def _open_downloaded(path: str) -> Elf:
    """Its folder stands as its root, so it is parsed without rights, as a container's file is."""
    with as_caller():
        folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
        try:
            return open_elf(os.path.basename(path), folder)
        finally:
            os.close(folder)
