"""Where the records of an .eh_frame section are, and which code each one covers."""

import ctypes
import struct
from typing import NamedTuple

from bpfsee.binaries.elfutils import POINTER, function

_RECORD = struct.Struct("<II")  # length, and distance back to the CIE
_PC_RELATIVE = 0x10
_FORMATS = {0x0: "Q", 0x2: "H", 0x3: "I", 0x4: "Q", 0xA: "h", 0xB: "i", 0xC: "q"}
_IDENTITY = b"\x7fELF\x02\x01\x01".ljust(16, b"\0")


class Cie(NamedTuple):
    """What a group of FDEs shares. Equal ones from different object files compare equal."""

    content: bytes
    pc_relative: bool
    span: struct.Struct  # of an FDE's first address and length
    augmented: bool  # FDEs have counted bytes ahead of their instructions
    code_alignment: int


class Fde(NamedTuple):
    start: int
    end: int
    cie: Cie
    body: bytes  # what follows the addresses


class _Data(ctypes.Structure):
    _fields_ = (
        ("buffer", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("version", ctypes.c_uint),
        ("size", ctypes.c_size_t),
        ("offset", ctypes.c_int64),
        ("align", ctypes.c_size_t),
    )


class _CieEntry(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_uint64),
        ("instructions", POINTER),
        ("instructions_end", POINTER),
        ("code_alignment", ctypes.c_uint64),
        ("data_alignment", ctypes.c_int64),
        ("return_address_register", ctypes.c_uint64),
        ("augmentation", ctypes.c_char_p),
        ("augmentation_data", POINTER),
        ("augmentation_size", ctypes.c_size_t),
        ("fde_augmentation_size", ctypes.c_size_t),
    )


def list_fdes(section: bytes, vaddr: int) -> list[Fde]:
    """The section's FDEs by address. libdw has no call that decodes their addresses."""
    cies: dict[int, Cie | None] = {}
    distinct: dict[bytes, Cie | None] = {}
    fdes = []
    following = 0
    while following + _RECORD.size <= len(section):
        offset = following
        length, back = _RECORD.unpack_from(section, offset)
        following = offset + 4 + length
        if length < 4 or following > len(section):
            break
        if not back:
            content = section[offset:following]
            if content not in distinct:
                distinct[content] = _read_cie(content)
            cies[offset] = distinct[content]
        elif (cie := cies.get(offset + 4 - back)) and length >= 4 + cie.span.size:
            offset += _RECORD.size
            start, size = cie.span.unpack_from(section, offset)
            if cie.pc_relative:
                start += vaddr + offset
            if start > 0 and size > 0:  # a linker zeroes those of discarded functions
                body = section[offset + cie.span.size : following]
                fdes.append(Fde(start, start + size, cie, body))
    fdes.sort(key=lambda fde: fde.start)
    return fdes


def _read_cie(content: bytes) -> Cie | None:
    entry = _CieEntry()
    padded = content + bytes(32)  # old libdw reads a little past a cut-off record
    data = _Data(buffer=padded, version=1, size=len(content))
    failed = function("dwarf_next_cfi", ctypes.c_int)(
        _IDENTITY,
        ctypes.byref(data),
        True,
        ctypes.c_uint64(0),
        ctypes.byref(ctypes.c_uint64()),
        ctypes.byref(entry),
    )
    if failed or entry.augmentation_size > len(content):
        return None
    letters = entry.augmentation
    operands = ctypes.string_at(entry.augmentation_data or 0, entry.augmentation_size)
    encoding = 0
    for letter in letters.decode("latin-1"):
        if letter == "R" and operands:
            encoding = operands[0]
            break
        if letter == "L":
            operands = operands[1:]
        elif letter == "P" and operands:
            operands = operands[1 + struct.calcsize(_FORMATS.get(operands[0] & 0xF, "")) :]
    number = _FORMATS.get(encoding & ~_PC_RELATIVE)
    if number is None:
        return None
    return Cie(
        content,
        bool(encoding & _PC_RELATIVE),
        struct.Struct(f"<2{number}"),
        letters.startswith(b"z"),
        entry.code_alignment,
    )
