"""The dynamic section, and the tables that the loader finds through it."""

import itertools
import struct
from functools import cached_property
from typing import Protocol

import numpy as np

from bpfsee.binaries.tables import RELA, Strings, view

_MAX_NEEDED = 4096
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SONAME = 1, 4, 5, 6, 10, 14
_DT_RELA, _DT_RELASZ, _DT_JMPREL, _DT_PLTRELSZ, _DT_RELR, _DT_RELRSZ = 7, 8, 23, 2, 36, 35
_DT_GNU_HASH = 0x6FFFFEF5


class _Image(Protocol):
    def read(self, vaddr: int, size: int) -> bytes: ...


class DynamicSection:
    def __init__(self, table: bytes, image: _Image) -> None:
        pairs: list[tuple[int, int]] = view(table, "<u8,<u8").tolist()
        self.entries = list(itertools.takewhile(lambda pair: pair[0], pairs))
        self._tags = dict(self.entries)
        self._image = image
        self.symbols_address = self._tags.get(_DT_SYMTAB, -1)

    @cached_property
    def strings(self) -> Strings:
        return Strings(self._table(_DT_STRTAB, _DT_STRSZ))

    def soname(self) -> str | None:
        offset = self._tags.get(_DT_SONAME)
        return None if offset is None else self.strings[offset] or None

    def needed(self) -> list[str]:
        offsets = [value for tag, value in self.entries if tag == _DT_NEEDED]
        return [self.strings[offset] for offset in offsets[:_MAX_NEEDED]]

    def rela(self) -> bytes:
        general, plt = self._table(_DT_RELA, _DT_RELASZ), self._table(_DT_JMPREL, _DT_PLTRELSZ)
        # Some linkers count the second table as part of the first.
        return general if general.endswith(plt) else general + plt

    def relr(self) -> bytes:
        return self._table(_DT_RELR, _DT_RELRSZ)

    def count_symbols(self) -> int:
        """Only section headers state it; the hash tables and the relocations imply it."""
        if _DT_HASH in self._tags:
            return int.from_bytes(self._image.read(self._tags[_DT_HASH] + 4, 4), "little")
        count = int(view(self.rela(), RELA)["symbol"].max(initial=0)) + 1
        vaddr = self._tags.get(_DT_GNU_HASH, -1)
        if len(header := self._image.read(vaddr, 16)) == 16:
            bucket_count, first_hashed, bloom_words, _ = struct.unpack("<4I", header)
            buckets = vaddr + 16 + 8 * bloom_words
            last = int(view(self._image.read(buckets, 4 * bucket_count), "<u4").max(initial=0))
            chain = self._image.read(buckets + 4 * (bucket_count + last - first_hashed), 4096)
            ends = np.flatnonzero(view(chain, "<u4") & 1)
            if last and len(ends):
                count = max(count, last + int(ends[0]) + 1)
        return count

    def _table(self, address_tag: int, size_tag: int) -> bytes:
        return self._image.read(self._tags.get(address_tag, -1), self._tags.get(size_tag, 0))
