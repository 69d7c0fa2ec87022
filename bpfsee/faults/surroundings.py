"""What a replay and a hunt both do around the program."""

import os
from typing import IO

from bpfsee.errors import BpfseeError
from bpfsee.processes.launch import Launch
from bpfsee.reporters.text import signal_name
from bpfsee.results.common import Exit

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


def shell_launch(command: str, beside: Launch) -> Launch:
    """A `--setup` or `--check` command, which runs as the program does, but without faults."""
    argv = ("/bin/sh", "-c", command)
    return Launch(argv, user=beside.user, env=beside.env, cwd=beside.cwd, foreground=False)


def ending(exit_: Exit) -> str:
    return f"status {exit_.code}" if exit_.signal is None else signal_name(exit_.signal)


def setup_failure(command: str, exit_: Exit, said: str = "") -> BpfseeError:
    return BpfseeError(f"--setup {command!r} ended with {ending(exit_)}. {said}".strip())
