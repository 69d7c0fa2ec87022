"""A folder of one run's own, from which its processes load a library."""

import os
from contextlib import suppress
from pathlib import Path

from bpfsee.errors import BpfseeError

_LEAST_ROOM = 4 << 20


def new_library_path(name: str) -> Path:
    """Any user can reach the path, but only the run's processes are told it."""
    return _place() / f"bpfsee-{os.urandom(8).hex()}" / os.urandom(12).hex() / name


def copy_library(built: Path, path: Path) -> None:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700)
        folder.chmod(0o711)
    path.write_bytes(built.read_bytes())
    path.chmod(0o755)


def remove_library(path: Path, *companions: str | Path) -> None:
    """Removes the files by name, which works with no descriptor to spare, and then the folders."""
    for file in (*companions, path):
        with suppress(OSError):
            os.unlink(file)
    for folder in (path.parent, path.parent.parent):
        with suppress(OSError):
            folder.rmdir()


def _place() -> Path:
    places = filter(None, ("/dev/shm", "/tmp", os.environ.get("TMPDIR"), "/var/tmp"))
    usable = list(filter(_can_preload_from, (Path(place).resolve() for place in places)))
    if not usable:
        raise BpfseeError(
            "no place for bpfsee's library: /dev/shm, /tmp and /var/tmp are full, read-only or "
            "noexec. Set TMPDIR to a folder whose path has no space or colon."
        )
    return max(usable, key=_is_public)


def _can_preload_from(place: Path) -> bool:
    if set(str(place)) & set(" :$") or not os.access(place, os.W_OK | os.X_OK):
        return False
    space = os.statvfs(place)
    has_inodes = not space.f_files or space.f_favail > 8
    roomy = space.f_bavail * space.f_frsize > _LEAST_ROOM and has_inodes
    return roomy and not space.f_flag & os.ST_NOEXEC


def _is_public(place: Path) -> bool:
    return all(folder.stat().st_mode & 0o001 for folder in (place, *place.parents))
