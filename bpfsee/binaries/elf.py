"""An executable or shared library, read lazily. What is damaged or cut off reads as absent."""

import contextlib
import hashlib
import itertools
import os
import stat
import struct
import time
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bpfsee.binaries import cache
from bpfsee.binaries.eh_frame import Fde, list_fdes
from bpfsee.binaries.files import open_regular
from bpfsee.binaries.headers import ElfError, ProgramHeader, SectionHeader, read_headers
from bpfsee.binaries.tables import (
    RELA,
    SYMBOL,
    Relocation,
    RelocationKind,
    Strings,
    Symbol,
    SymbolTable,
    relr_addresses,
    view,
)

__all__ = ["Elf", "ElfError", "Relocation", "RelocationKind", "Segment", "Symbol", "open_elf"]

MAX_READ_BYTES = 1 << 30  # of one table or segment
MAX_CODE_ADDRESS = 1 << 32  # tables here and in the kernel keep 32 bits
_MAX_LISTED = 4096  # libraries, notes or code sections
_MAX_HASHED_BYTES = 256 << 20
_SETTLED_NS = 2 * 10**9  # longer than any file system's clock tick

_PT_LOAD, _PT_DYNAMIC, _PT_INTERP, _PT_NOTE, _PT_GNU_EH_FRAME = 1, 2, 3, 4, 0x6474E550
_PF_X, _PF_W = 1, 2
_SHT_SYMTAB, _SHT_RELA, _SHT_NOTE, _SHT_NOBITS, _SHT_DYNSYM = 2, 4, 7, 8, 11
_SHF_ALLOC, _SHF_EXECINSTR = 2, 4
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SONAME = 1, 4, 5, 6, 10, 14
_DT_RELA, _DT_RELASZ, _DT_JMPREL, _DT_PLTRELSZ, _DT_RELR, _DT_RELRSZ = 7, 8, 23, 2, 36, 35
_DT_GNU_HASH = 0x6FFFFEF5
_NT_GNU_BUILD_ID = 3

T = TypeVar("T")


class Segment(NamedTuple):
    vaddr: int
    offset: int
    filesz: int
    memsz: int
    executable: bool
    writable: bool


class Elf:
    """Keeps its own descriptor, so it outlives the file's deletion.

    `path` is the name that the target knows, under the folder that the descriptor `root` refers
    to; debug files are looked for there. Addresses are the file's own, without a load bias.
    """

    def __init__(self, fd: int, path: str, root: int | None = None) -> None:
        self.status = os.fstat(fd)
        if not stat.S_ISREG(self.status.st_mode):
            raise ElfError(f"{path} is not a regular file.")
        self.entry, self._programs, self._sections = read_headers(fd, path)
        if not self._programs and not self._sections:
            raise ElfError(f"{path} is damaged: it has no readable headers.")
        self.path = path
        self.note_damage: Callable[[], None] = lambda: None  # called when a part is given up
        self._opener, self._has_failed_to_read = os.getpid(), False
        self.name = os.path.basename(path)
        self.fd = self._keep(fd)
        self.root = None if root is None else self._keep(root)
        self.segments = [
            Segment(
                h.vaddr, h.offset, h.filesz, h.memsz, bool(h.flags & _PF_X), bool(h.flags & _PF_W)
            )
            for h in self._programs_of(_PT_LOAD)
        ]
        self._first_build_id = self.build_id

    def __repr__(self) -> str:
        return f"Elf({self.path!r})"

    def read(self, vaddr: int, size: int) -> bytes:
        """Fewer bytes come back where the segment or the file ends."""
        segment = self._segment_at(vaddr)
        if segment is None:
            return b""
        skipped = vaddr - segment.vaddr
        return self._read_file(segment.offset + skipped, min(size, segment.filesz - skipped))

    def file_offset(self, vaddr: int) -> int | None:
        segment = self._segment_at(vaddr)
        return None if segment is None else segment.offset + vaddr - segment.vaddr

    def section(self, name: str) -> tuple[int, int] | None:
        """Its address and size."""
        header = self._section_named(name)
        return None if header is None else (header.vaddr, header.size)

    def section_data(self, name: str) -> bytes:
        return self._content(self._section_named(name))

    @cached_property
    def code_sections(self) -> list[tuple[int, int]]:
        """Addresses and sizes; those of executable segments if section headers are stripped, or
        disagree with them."""
        code = _SHF_ALLOC | _SHF_EXECINSTR
        sections = [(h.vaddr, h.size) for h in self._sections if h.flags & code == code]
        segments = [
            (s.vaddr, s.filesz)
            for s in self.segments
            if s.executable and s.vaddr + s.filesz < MAX_CODE_ADDRESS
        ]
        are_sound = 0 < len(sections) <= _MAX_LISTED and all(
            any(0 <= start - low <= room - size for low, room in segments)
            for start, size in sections
        )
        return sorted(sections if are_sound else segments)

    @cached_property
    def soname(self) -> str | None:
        offset = self._tags.get(_DT_SONAME)
        return None if offset is None else self._dynamic_strings[offset] or None

    @cached_property
    def needed(self) -> list[str]:
        offsets = [value for tag, value in self._dynamic if tag == _DT_NEEDED]
        return [self._dynamic_strings[offset] for offset in offsets[:_MAX_LISTED]]

    @cached_property
    def interpreter(self) -> str | None:
        for header in self._programs_of(_PT_INTERP):
            text = self._read_file(header.offset, min(header.filesz, 4096))
            return os.fsdecode(text.partition(b"\0")[0]) or None
        return None

    @cached_property
    def build_id(self) -> str | None:
        """In hex. Anyone can forge one: it finds debug files, and `digest` identifies."""
        # A separate debug file keeps its notes, but not where its program headers say.
        places = [(h.offset, h.size) for h in self._sections if h.type == _SHT_NOTE]
        places = places or [(h.offset, h.filesz) for h in self._programs_of(_PT_NOTE)]
        for offset, size in places[:_MAX_LISTED]:
            notes = self._read_file(offset, min(size, 4096))
            while len(notes) >= 16:
                name_size, size, kind, name = struct.unpack_from("<III4s", notes)
                start = 12 + (name_size + 3 & ~3)
                if kind == _NT_GNU_BUILD_ID and name == b"GNU\0":
                    return notes[start : start + size].hex() or None
                notes = notes[start + (size + 3 & ~3) :]
        return None

    @cached_property
    def imports(self) -> frozenset[str]:
        return frozenset(self._unless_damaged(self.dynamic_symbol_table.undefined))

    @cached_property
    def exports(self) -> list[Symbol]:
        """Defined dynamic functions: every alias, and every version of a name."""
        return list(self._unless_damaged(self.dynamic_symbol_table.functions))

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The defined functions of the full symbol table; none if the file is stripped."""
        return list(self._unless_damaged(self.symbol_table.functions))

    @cached_property
    def relocations(self) -> list[Relocation]:
        relocations = self.dynamic_symbol_table.resolve(self._rela_rows)
        addresses = relr_addresses(self._dynamic_table(_DT_RELR, _DT_RELRSZ))
        return relocations + [
            Relocation(
                at, RelocationKind.RELATIVE, None, int.from_bytes(self.read(at, 8), "little")
            )
            for at in itertools.islice(addresses, self.status.st_size // 8)
        ]

    @cached_property
    def function_ranges(self) -> list[tuple[int, int]]:
        return [(fde.start, fde.end) for fde in self.read_fdes()]

    def read_fdes(self) -> list[Fde]:
        if place := self.section(".eh_frame"):
            return list_fdes(self.read(*place), place[0])
        for header in self._programs_of(_PT_GNU_EH_FRAME):
            index = self.read(header.vaddr, 8)
            if index.startswith(b"\x01\x1b"):  # the version, and "four bytes, relative"
                vaddr = header.vaddr + 4 + int.from_bytes(index[4:], "little", signed=True)
                return list_fdes(self.read(vaddr, MAX_READ_BYTES), vaddr)
        return []

    @cached_property
    def symbol_table(self) -> SymbolTable:
        for header in self._sections:
            if header.type == _SHT_SYMTAB and header.link < len(self._sections):
                names = Strings(self._content(self._sections[header.link]))
                return SymbolTable(self._content(header), names, self.path)
        return SymbolTable(b"", Strings(b""), self.path)

    @cached_property
    def dynamic_symbol_table(self) -> SymbolTable:
        vaddr = self._tags.get(_DT_SYMTAB, -1)
        sizes = [h.size for h in self._sections if h.type == _SHT_DYNSYM and h.vaddr == vaddr]
        size = sizes[0] if sizes else self._count_dynamic_symbols() * SYMBOL.itemsize
        return SymbolTable(self.read(vaddr, size), self._dynamic_strings, self.path)

    @cached_property
    def foreign_root(self) -> tuple[int, int] | None:
        """Names the container or chroot that it was found in. User numbers there aren't ours."""
        if self.root is None or os.path.samestat(root := os.fstat(self.root), os.stat("/")):
            return None
        return root.st_dev, root.st_ino

    @cached_property
    def digest(self) -> str:
        """A cache key for the content. Files that different users can write never share one.

        Otherwise a user could have a copy of libc hashed, and swap its content before it is read.
        """
        status = self.status
        identity = repr((_identity(status), self.foreign_root))
        if status.st_size > _MAX_HASHED_BYTES:
            return hashlib.sha256(identity.encode()).hexdigest()
        if status.st_size < 1 << 17 or time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
            return self._hash_content().hex()
        return cache.cached("digest", identity, self._hash_content).hex()

    def has_changed(self) -> bool:
        now = os.fstat(self.fd)
        return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)

    def was_rewritten(self) -> bool:
        """Not merely touched. It takes the build ID's word for that, so no cache may."""
        if not self.has_changed():
            return False
        with contextlib.suppress(ElfError):
            now = Elf(self.fd, self.path)
            is_alike = now.status.st_size == self.status.st_size
            return not (is_alike and now.build_id and now.build_id == self._first_build_id)
        return True

    def cached(self, kind: str, compute: Callable[[], bytes]) -> bytes:
        """`cache.cached` for this file, but nothing is kept if it was rewritten meanwhile."""
        data = cache.load(kind, self.digest)
        if data is None:
            data = compute()
            if not self.has_changed() and not self._has_failed_to_read:
                cache.store(kind, self.digest, data)
        return data

    def _hash_content(self) -> bytes:
        status = self.status
        group = status.st_gid if status.st_mode & stat.S_IWGRP else None
        writers = (status.st_uid, group, status.st_mode & stat.S_IWOTH, self.foreign_root)
        digest = hashlib.sha256(repr(writers).encode())
        for offset in range(0, status.st_size, 1 << 20):
            digest.update(self._read_file(offset, 1 << 20))
        return digest.digest()

    def _unless_damaged(self, read: Callable[[], Iterable[T]]) -> Iterable[T]:
        try:
            return read()
        except ElfError:
            self.note_damage()
            return ()

    def _keep(self, fd: int) -> int:
        own = os.dup(fd)
        weakref.finalize(self, os.close, own).atexit = False  # other finalisers still read
        return own

    def _read_file(self, offset: int, size: int) -> bytes:
        size = min(size, self.status.st_size - offset, MAX_READ_BYTES)
        try:
            return os.pread(self.fd, size, offset) if size > 0 else b""
        except OSError:  # a failing disk, or a lost server
            if os.getpid() != self._opener:
                raise  # a worker's partial answer would be kept
            self._has_failed_to_read = True
            self.note_damage()
            return b""

    def _segment_at(self, vaddr: int) -> Segment | None:
        for segment in self.segments:
            if 0 <= vaddr - segment.vaddr < segment.filesz:
                return segment
        return None

    def _programs_of(self, kind: int) -> list[ProgramHeader]:
        return [header for header in self._programs if header.type == kind]

    def _section_named(self, name: str) -> SectionHeader | None:
        return next((header for header in self._sections if header.name == name), None)

    def _content(self, header: SectionHeader | None) -> bytes:
        if header is None or header.type == _SHT_NOBITS:
            return b""
        return self._read_file(header.offset, header.size)

    @cached_property
    def _dynamic(self) -> list[tuple[int, int]]:
        entries = []
        for header in self._programs_of(_PT_DYNAMIC)[:1]:
            table = self.read(header.vaddr, min(header.filesz, 1 << 20))
            for tag, value in view(table, "<u8,<u8").tolist():
                if not tag:
                    break
                entries.append((tag, value))
        return entries

    @cached_property
    def _tags(self) -> dict[int, int]:
        return dict(self._dynamic)

    def _dynamic_table(self, address_tag: int, size_tag: int) -> bytes:
        return self.read(self._tags.get(address_tag, -1), self._tags.get(size_tag, 0))

    @cached_property
    def _dynamic_strings(self) -> Strings:
        return Strings(self._dynamic_table(_DT_STRTAB, _DT_STRSZ))

    @cached_property
    def _rela_rows(self) -> NDArray[Any]:
        if self._dynamic:
            general = self._dynamic_table(_DT_RELA, _DT_RELASZ)
            plt = self._dynamic_table(_DT_JMPREL, _DT_PLTRELSZ)
            # Some linkers count the second table as part of the first.
            tables = [general] if general.endswith(plt) else [general, plt]
        else:  # a static program applies its IRELATIVE relocations itself
            loaded = [h for h in self._sections if h.type == _SHT_RELA and h.flags & _SHF_ALLOC]
            tables = [self._content(header) for header in loaded[:2]]
        return view(b"".join(tables), RELA)

    def _count_dynamic_symbols(self) -> int:
        """Only section headers state it; the hash tables and the relocations imply it."""
        if _DT_HASH in self._tags:
            return int.from_bytes(self.read(self._tags[_DT_HASH] + 4, 4), "little")
        count = int(self._rela_rows["symbol"].max(initial=0)) + 1
        vaddr = self._tags.get(_DT_GNU_HASH, -1)
        if len(header := self.read(vaddr, 16)) == 16:
            bucket_count, first_hashed, bloom_words, _ = struct.unpack("<4I", header)
            buckets = vaddr + 16 + 8 * bloom_words
            last = int(view(self.read(buckets, 4 * bucket_count), "<u4").max(initial=0))
            chain = self.read(buckets + 4 * (bucket_count + last - first_hashed), 4096)
            ends = np.flatnonzero(view(chain, "<u4") & 1)
            if last and len(ends):
                count = max(count, last + int(ends[0]) + 1)
        return count


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return (
        status.st_dev,
        status.st_ino,
        status.st_uid,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )


def open_elf(path: str, root: int | None = None) -> Elf:
    try:
        fd = open_regular(path, root)
    except OSError as error:
        raise ElfError(f"can't read {path}: {error.strerror}.") from None
    try:
        return Elf(fd, path, root)
    finally:
        os.close(fd)
