"""Reads the description of a process from its core file. What is cut off reads as absent."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from bpfsee.arch import registers
from bpfsee.binaries.headers import ElfError, ProgramHeader, read_headers

_ET_CORE = 4
_PT_LOAD, _PT_NOTE = 1, 4
_NT_PRSTATUS, _NT_AUXV, _NT_FILE = 1, 6, 0x46494C45
_STATUS_TID, _STATUS_REGISTERS = 32, 112  # in struct elf_prstatus
_MOST_SEGMENTS = 1 << 20
_MOST_NOTE_BYTES = 1 << 30
_ADDRESSES_END = 1 << 62  # Only the kernel's own page lies above.


class CoreThread(NamedTuple):
    tid: int
    registers: registers.Registers
    vector_registers: list[int]


class MappedFile(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


class CoreFile:
    """Raises ElfError unless the file is a core of this CPU's."""

    def __init__(self, fd: int, path: str) -> None:
        headers = read_headers(fd, path, _MOST_SEGMENTS).programs
        if int.from_bytes(os.pread(fd, 2, 16), "little") != _ET_CORE:
            raise ElfError(f"{path} is a program or a library, not a core file.")
        self.size = os.fstat(fd).st_size
        self.missing_bytes = max(
            max((h.offset + h.filesz for h in headers if h.filesz), default=0) - self.size, 0
        )
        self.segments: list[ProgramHeader] = []
        for header in sorted(headers, key=lambda header: header.vaddr):
            is_whole_pages = (header.vaddr | header.memsz) % 4096 == 0
            is_sound = (
                is_whole_pages and 0 < header.vaddr < header.vaddr + header.memsz < _ADDRESSES_END
            )
            last = self.segments[-1] if self.segments else None
            if (
                header.type == _PT_LOAD
                and is_sound
                and not (last and last.vaddr + last.memsz > header.vaddr)
            ):
                self.segments.append(header)
        if not self.segments:
            raise ElfError(f"{path} is cut off or damaged: it describes no memory.")
        self.threads: list[CoreThread] = []
        self.files: list[MappedFile] = []
        self.auxiliary_vector: dict[int, int] = {}
        for header in [h for h in headers if h.type == _PT_NOTE and h.offset < self.size][:4]:
            size = min(header.filesz, self.size, _MOST_NOTE_BYTES)
            for kind, content in _notes(os.pread(fd, size, header.offset)):
                with contextlib.suppress(struct.error, ValueError):  # It is too short.
                    self._take_note(kind, content)

    def _take_note(self, kind: int, content: bytes) -> None:
        if kind == _NT_PRSTATUS:
            [tid] = struct.unpack_from("i", content, _STATUS_TID)
            general = registers.Registers.from_core(content[_STATUS_REGISTERS:])
            self.threads.append(CoreThread(tid, general, []))
        elif kind == registers.VECTOR_SET and self.threads:
            count = min(len(content) // 8, registers.VECTOR_WORDS)
            self.threads[-1].vector_registers[:] = (ctypes.c_int64 * count).from_buffer_copy(
                content
            )
        elif kind == registers.THREAD_POINTER_SET and self.threads:
            [self.threads[-1].registers.thread_pointer] = struct.unpack_from("q", content)
        elif kind == _NT_AUXV:
            self.auxiliary_vector = dict(struct.iter_unpack("2Q", content))
        elif kind == _NT_FILE:
            count, page = struct.unpack_from("2Q", content)
            spans = struct.iter_unpack("3Q", content[16 : 16 + 24 * count])
            paths = content[16 + 24 * count :].split(b"\0")
            self.files = [
                MappedFile(start, end, pages * page, os.fsdecode(path))
                for (start, end, pages), path in zip(spans, paths, strict=False)
                if start < end < _ADDRESSES_END and pages * page < _ADDRESSES_END
            ]


def _notes(data: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position + 12 <= len(data):
        name_size, size, kind = struct.unpack_from("3I", data, position)
        if not name_size:
            return
        start = position + 12 + (name_size + 3 & -4)
        yield kind, data[start : start + size]
        position = start + (size + 3 & -4)
