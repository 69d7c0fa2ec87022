"""Passes settings to the supervisor, and reads its answers: see shim/syscalls/exchange.h."""

import ctypes
import os
import sys
from collections.abc import Iterator
from typing import Any

from bpfsee.analysis.syscalls.choice import Choice
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.analysis.syscalls.roles import role_table
from bpfsee.errors import BpfseeError
from bpfsee.layouts import read_layouts
from bpfsee.linux import memfd_create

LAYOUTS = read_layouts("shim", "syscalls/records.h", "syscalls/exchange.h")


class Answer:
    """The sections that the supervisor has written for one request."""

    def __init__(self, statistics: Any, sections: dict[str, bytes]) -> None:
        self.statistics, self._sections = statistics, sections

    def rows(self, section: str, struct: str) -> Any:
        data, kind = self._sections[f"SECTION_{section}"], LAYOUTS.structs[struct]
        return (kind * (len(data) // ctypes.sizeof(kind))).from_buffer_copy(data)

    def sized(self, section: str) -> Iterator[bytes]:
        """The records of a section in which each comes after its size."""
        data, at = self._sections[f"SECTION_{section}"], 0
        while at < len(data):
            start = at + 8
            at = start + int.from_bytes(data[at:start], sys.byteorder)
            yield data[start:at]

    def headed(self, section: str, struct: str) -> Iterator[tuple[Any, bytes]]:
        """The same, each split into a structure and the rest."""
        kind = LAYOUTS.structs[struct]
        for record in self.sized(section):
            yield kind.from_buffer_copy(record), record[ctypes.sizeof(kind) :]


class Exchange:
    def __init__(self, options: SyscallsOptions, choice: Choice | None, by_image: bool) -> None:
        self._settings = LAYOUTS.structs["settings"](
            slower_than_ns=options.slower_than_ns or 0,
            max_rows=options.max_rows,
            max_stacks=options.max_stacks,
            is_chosen_only=bool(choice),
            is_timed=not options.count_only,
            has_histograms=options.histogram,
            only_failed=options.failed,
            by_image=by_image,
            by_thread=options.by_thread,
            by_fd=options.by_fd,
            by_path=options.lists_paths,
            has_stacks=options.stacks,
            walks_stacks=options.walks_stacks,
            lists_slow=options.slower_than is not None,
        )
        self.fd = memfd_create("bpfsee-exchange")
        start = bytes(self._settings) + bytes(role_table(choice))
        self._sections_at = os.write(self.fd, start)

    def keep_only_above(self, least_kept_ns: list[int]) -> None:
        self._settings.least_kept_ns[:] = least_kept_ns
        os.pwrite(self.fd, self._settings, 0)

    def read(self, message: bytes) -> Answer:
        answer = LAYOUTS.structs["answer"].from_buffer_copy(message)
        if answer.error:
            raise BpfseeError(f"can't fetch the counts: {os.strerror(answer.error)}.")
        with open(self.fd, "rb", closefd=False) as file:
            file.seek(self._sections_at)
            names = LAYOUTS.enums["section"]
            sections = dict(zip(names, map(file.read, answer.sizes), strict=False))
        return Answer(answer.statistics, sections)

    def close(self) -> None:
        os.close(self.fd)
