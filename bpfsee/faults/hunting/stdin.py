"""Keeps the hunt's input, so that every run and every replay gets the same."""

import os
import select
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from bpfsee.errors import BpfseeError
from bpfsee.faults.surroundings import scratch_file
from bpfsee.targets.privileges import as_caller

MAX_BYTES = 1 << 30
_PATIENCE_SECONDS = 0.2
_CHUNK = 1 << 20


class RecordedInput:
    """A context manager. No input, a terminal and empty input all become /dev/null."""

    def __init__(self) -> None:
        self._file = scratch_file()
        self._path: str | None = None

    def __enter__(self) -> "RecordedInput":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def record(
        self, fd: int | None, is_wanted: Callable[[int], bool], should_stop: Callable[[], bool]
    ) -> None:
        """A silent pipe may be an idle one that was inherited, so `is_wanted` is asked first."""
        if fd is None or os.isatty(fd):
            return
        try:
            status = os.fstat(fd)
            if not select.select([fd], [], [], _PATIENCE_SECONDS)[0] and not is_wanted(fd):
                return
            if stat.S_ISREG(status.st_mode) and os.lseek(fd, 0, os.SEEK_CUR) == 0:
                with suppress(OSError):
                    path = os.readlink(f"/proc/self/fd/{fd}")
                    self._path = path if os.path.samestat(os.stat(path), status) else None
            while _has_input(fd, should_stop) and (chunk := os.read(fd, _CHUNK)):
                self._file.write(chunk)
                if self._file.tell() > MAX_BYTES:
                    raise BpfseeError("stdin has over 1 GiB to replay. Give the hunt less input.")
        except OSError as error:
            if self._file.tell():  # else it is closed or write-only, as under nohup
                raise BpfseeError(f"can't keep a copy of stdin: {error.strerror}.") from None

    def open(self) -> IO[bytes]:
        """With an offset of its own."""
        path = f"/proc/self/fd/{self._file.fileno()}" if self._file.tell() else os.devnull
        return open(path, "rb", buffering=0)

    def lasting_path(self) -> str | None:
        """For a replay. Input that came through a pipe is saved at the first call."""
        if not self._file.tell():
            return None
        if self._path is None:
            with self.open() as source:
                with as_caller():
                    fd, self._path = tempfile.mkstemp(prefix="bpfsee-stdin-")
                with open(fd, "wb") as copy:
                    copy.writelines(iter(lambda: source.read(_CHUNK), b""))
        return self._path


def _has_input(fd: int, should_stop: Callable[[], bool]) -> bool:
    while not should_stop():
        if select.select([fd], [], [], _PATIENCE_SECONDS)[0]:
            return True
    return False
