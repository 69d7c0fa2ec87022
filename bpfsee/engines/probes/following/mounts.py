"""A command that has a mount namespace of its own would keep its mounts to itself."""

import contextlib
import os
import re

from bpfsee.binaries.elf import ElfError, open_elf

_MOUNTERS = re.compile(r"u?mount2?|(?:move_|fs)mount|fuse_.*(?:main|mount).*|mnt_context_.*")


def is_made_to_mount(program: str) -> bool:
    with contextlib.suppress(ElfError):
        return any(map(_MOUNTERS.fullmatch, open_elf(program).imports))
    return False


class MountWatch:
    """Outlives the process, whose namespace it keeps."""

    def __init__(self, pid: int) -> None:
        self._table = open(f"/proc/{pid}/mounts", "rb")  # noqa: SIM115
        self._before = _folders(self._table.read())

    def added(self) -> list[str]:
        """Apart from those that have arrived from our own namespace."""
        self._table.seek(0)
        with open("/proc/self/mounts", "rb") as ours:
            return sorted(_folders(self._table.read()) - self._before - _folders(ours.read()))

    def close(self) -> None:
        self._table.close()


def _folders(table: bytes) -> set[str]:
    return {os.fsdecode(line.split()[1]) for line in table.splitlines()}
