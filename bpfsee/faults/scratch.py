"""Temporary files that take a program's output."""

import os
from typing import IO

_SPARE_BYTES = 64 << 10


def scratch_file() -> IO[bytes]:
    """A regular file with no name. A program of another user can open it again as /dev/stdout."""
    import tempfile

    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    os.fchmod(file.fileno(), 0o666)
    return file


def lack_of_room() -> str | None:
    """Says so if a scratch file couldn't grow: a run's output may then have been cut off."""
    import tempfile

    try:
        with scratch_file() as probe:
            os.posix_fallocate(probe.fileno(), 0, _SPARE_BYTES)
    except OSError as error:
        return f"can't keep the command's output in {tempfile.gettempdir()}: {error.strerror}"
    return None
