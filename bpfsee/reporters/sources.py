"""Where a frame's source file lies as seen from here, and what its line says."""

import contextlib
import functools
import os
import re
import stat
from pathlib import Path

from bpfsee.errors import BpfseeError
from bpfsee.processes.privileges import as_caller
from bpfsee.reporters.text import frame_place
from bpfsee.results.common import Frame, Stack
from bpfsee.results.toolchain import is_own

# A target or a saved result chooses the file's name, and must not get a secret into a report.
_SOURCE_NAME = re.compile(
    r"\.(c|cc|cpp|cxx|c\+\+|h|hh|hpp|hxx|inc|ipp|tcc|cu|m|mm|rs|go|zig|d|swift|f\d*|ad[bs]|pyx)$",
    re.IGNORECASE,
)
_MAX_FILE_BYTES = 16 << 20
_MAX_LINE_LENGTH = 200


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it was deleted
        return "/"


def nearby_place(frame: Frame) -> str:
    """The frame's line or module. A path is relative to the current folder if that is shorter."""
    place, here = frame_place(frame), _current_folder()
    if not place.startswith("/") or here == "/":
        return place
    return min(place, os.path.relpath(place, here), key=len)


def project_root() -> Path:
    """The top of the Git work tree around the current folder, or else that folder."""
    here = Path(_current_folder())
    return next((each for each in (here, *here.parents) if os.path.exists(each / ".git")), here)


def path_in_project(frame: Frame, root: Path) -> str | None:
    """A file that the compiler named without its folder counts if the project has it."""
    return _in_project(frame.file, root) if frame.file else None


@functools.lru_cache(maxsize=1 << 12)
def _in_project(file: str, root: Path) -> str | None:
    path = root / file
    if not os.path.isabs(file) and not os.path.exists(path):
        return None
    for spelling in (os.path.normpath, os.path.realpath):
        with contextlib.suppress(ValueError):
            return str(Path(spelling(path)).relative_to(root))
    return None


def own_line(stack: Stack, root: Path) -> Frame | None:
    """The innermost frame that the user can edit: in the project, if any is."""
    lines = [frame for frame in stack if frame.file and is_own(frame)]
    return next((each for each in lines if path_in_project(each, root)), next(iter(lines), None))


def source_text(frame: Frame) -> str | None:
    """The text of the frame's line, unless the file is missing or was edited after the build."""
    if not frame.file or not frame.line or frame.line < 1:
        return None
    try:
        lines = _read_lines(frame.file, frame.module_path)
    except (OSError, ValueError, BpfseeError):
        return None
    text = b"".join(lines[frame.line - 1 : frame.line]).strip().decode(errors="replace")
    return text.replace("\t", " ")[:_MAX_LINE_LENGTH] or None


def _read_lines(path: str, program: str | None) -> list[bytes]:
    with as_caller():
        path = os.path.realpath(path)
        status = os.stat(path)
        if not _SOURCE_NAME.search(path) or not stat.S_ISREG(status.st_mode):
            return []
        if program and os.path.exists(program) and os.stat(program).st_mtime < status.st_mtime:
            return []
        return _lines_of(path, status.st_mtime_ns) if status.st_size <= _MAX_FILE_BYTES else []


@functools.lru_cache(maxsize=16)
def _lines_of(path: str, changed_at: int) -> list[bytes]:
    """`changed_at` only keeps the cache fresh."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return (file.read(_MAX_FILE_BYTES) or b"").split(b"\n")
