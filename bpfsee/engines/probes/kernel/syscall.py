"""The bpf system call, for the commands that BCC doesn't wrap."""

import ctypes
import enum
import struct
from typing import Any

from bpfsee.linux import syscall


class Command(enum.IntEnum):
    MAP_CREATE = 0
    MAP_LOOKUP_ELEM = 1
    MAP_UPDATE_ELEM = 2
    MAP_DELETE_ELEM = 3
    PROG_LOAD = 5
    PROG_TEST_RUN = 10
    RAW_TRACEPOINT_OPEN = 17
    BTF_LOAD = 18
    MAP_LOOKUP_BATCH = 24
    MAP_LOOKUP_AND_DELETE_BATCH = 25
    MAP_UPDATE_BATCH = 26
    MAP_DELETE_BATCH = 27
    LINK_CREATE = 28
    ITER_CREATE = 33


def attributes(layout: str, *fields: Any) -> "ctypes.Array[ctypes.c_char]":
    """A `union bpf_attr`. Bytes, arrays and ctypes buffers in a Q field stand for their address,
    so the caller must keep them alive."""
    packed = struct.pack("=" + layout, *map(_value_of, fields))
    return ctypes.create_string_buffer(packed, len(packed))


def bpf(command: Command, attr: "ctypes.Array[ctypes.c_char]") -> int:
    return syscall("bpf", command, attr, len(attr))


def _value_of(field: Any) -> Any:
    if isinstance(field, bytes):
        return ctypes.cast(ctypes.c_char_p(field), ctypes.c_void_p).value
    if isinstance(field, ctypes.Array):
        return ctypes.addressof(field)
    return field.ctypes.data if hasattr(field, "ctypes") else field
