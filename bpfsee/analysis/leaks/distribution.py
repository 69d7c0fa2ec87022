"""Telling the distribution's files from the user's own."""

import contextlib
import functools
import os
from pathlib import Path

from bpfsee.processes.mappings import DELETED

_SYSTEM_FOLDERS = ("/usr/", "/bin/", "/sbin/", "/lib/", "/lib32/", "/lib64/")
_LOCAL_FOLDERS = ("/usr/local/", "/usr/src/", "/usr/home/")
_DPKG_LISTS = Path("/var/lib/dpkg/info")


@functools.cache
def is_distribution_file(path: str) -> bool:
    """Where dpkg keeps lists, what `make install` put in /usr doesn't count."""
    real = os.path.realpath(path.removesuffix(DELETED)) if os.path.isabs(path) else path
    if not real.startswith(_SYSTEM_FOLDERS) or real.startswith(_LOCAL_FOLDERS):
        return False
    packaged = _packaged_paths()
    # Packages may list /bin/ls for what is really /usr/bin/ls.
    names = (real, real.removeprefix("/usr"))
    return not packaged or any(b"\n%s\n" % os.fsencode(name) in packaged for name in names)


@functools.cache
def _packaged_paths() -> bytes:
    lists = []
    for listing in _DPKG_LISTS.glob("*.list"):
        with contextlib.suppress(OSError):
            lists.append(listing.read_bytes())
    return b"\n".join(lists)
