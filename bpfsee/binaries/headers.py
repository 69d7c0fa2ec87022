"""The program and section headers of an ELF file, from libelf."""

import ctypes
import os
import struct
from typing import NamedTuple

from bpfsee.arch import machine
from bpfsee.binaries.elfutils import POINTER, elf_handle, function
from bpfsee.errors import BpfseeError

_IDENTITY = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_MAX_PROGRAM_HEADERS = 1170  # as many as the kernel would load
_FILE_HEADER = struct.Struct("<18xH4xQ8xQ12xH2x")
_PROGRAM_HEADER = struct.Struct("<IIQQ8xQQQ")
_SECTION_HEADER = struct.Struct("<IIQQQQI20x")


class ElfError(BpfseeError):
    """The file is not a readable ELF file for this CPU."""


class ProgramHeader(NamedTuple):
    type: int
    flags: int
    offset: int
    vaddr: int
    filesz: int
    memsz: int
    align: int


class SectionHeader(NamedTuple):
    name: str
    type: int
    flags: int
    vaddr: int
    offset: int
    size: int
    link: int


class Headers(NamedTuple):
    entry: int
    programs: list[ProgramHeader]
    sections: list[SectionHeader]  # by index; empty if stripped or cut off


def read_headers(fd: int, path: str, most_programs: int = _MAX_PROGRAM_HEADERS) -> Headers:
    try:
        start = os.pread(fd, _FILE_HEADER.size, 0)
    except OSError as error:
        raise ElfError(f"can't read {path}: {error.strerror}.") from None
    if len(start) < _FILE_HEADER.size or not start.startswith(_IDENTITY):
        raise ElfError(f"{path} is not a 64-bit ELF file.")
    built_for, entry, sections_offset, section_count = _FILE_HEADER.unpack(start)
    if built_for != machine.ELF_MACHINE:
        raise ElfError(f"{path} is not built for {machine.TITLE}.")
    if sections_offset and not section_count:
        # Extended numbering, which linked files never need, lets a file claim gigabytes of headers.
        raise ElfError(f"{path} has more than 65,279 sections.")
    with elf_handle(fd) as handle:
        return Headers(
            entry, _program_headers(handle, most_programs), _section_headers(handle, section_count)
        )


def _program_headers(handle: ctypes.c_void_p, most: int) -> list[ProgramHeader]:
    count = ctypes.c_size_t()
    if function("elf_getphdrnum", ctypes.c_int)(handle, ctypes.byref(count)):
        return []
    get = function("gelf_getphdr", POINTER)
    raw = ctypes.create_string_buffer(_PROGRAM_HEADER.size)
    return [
        ProgramHeader(*_PROGRAM_HEADER.unpack(raw))
        for index in range(min(count.value, most))
        if get(handle, index, raw)
    ]


def _section_headers(handle: ctypes.c_void_p, count: int) -> list[SectionHeader]:
    names = ctypes.c_size_t()
    if function("elf_getshdrstrndx", ctypes.c_int)(handle, ctypes.byref(names)):
        return []
    get_section = function("elf_getscn", POINTER, POINTER, ctypes.c_size_t)
    get_header = function("gelf_getshdr", POINTER, POINTER, POINTER)
    get_name = function("elf_strptr", ctypes.c_char_p, POINTER, ctypes.c_size_t, ctypes.c_size_t)
    raw = ctypes.create_string_buffer(_SECTION_HEADER.size)
    sections = []
    for index in range(count):
        if not get_header(get_section(handle, index), raw):
            return []
        name, *fields = _SECTION_HEADER.unpack(raw)
        sections.append(SectionHeader(os.fsdecode(get_name(handle, names, name) or b""), *fields))
    return sections
