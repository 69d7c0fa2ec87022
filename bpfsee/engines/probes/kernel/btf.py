"""Offsets in the running kernel's structures, from its BTF, by way of the libbpf inside BCC."""

import ctypes
import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from bpfsee.binaries import cache
from bpfsee.engines.probes.kernel.bcc import load_bcc
from bpfsee.errors import BpfseeError

_KIND_STRUCT, _KIND_FUNCTION = 4, 12
_TYPE = struct.Struct("<III")  # name, kind and member count, size
_MEMBER = struct.Struct("<III")  # name, type, offset in bits
# A kernel that is built without IPv6 never reaches the code that reads these.
_OPTIONAL = ("skc_v6_daddr", "skc_v6_rcv_saddr")


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def kernel_offsets(names: Iterable[str]) -> dict[str, int]:
    """`task_struct__mm` is a member's offset, `sizeof__upid` a structure's size, and
    `function__bpf_iter_task` a function's type number."""
    wanted = sorted(set(names))
    data = cache.cached("btf", f"{boot_id()}{wanted}", lambda: json.dumps(_read(wanted)).encode())
    offsets: dict[str, int] = json.loads(data)
    return offsets


def _read(names: list[str]) -> dict[str, int]:
    types = _KernelTypes()
    try:
        return {name: types.offset(*name.split("__", 1)) for name in names}
    finally:
        types.close()


class _KernelTypes:
    def __init__(self) -> None:
        self._lib = ctypes.CDLL(load_bcc().libbcc.lib._name)
        self._lib.btf__load_vmlinux_btf.restype = ctypes.c_ssize_t
        self._lib.btf__type_by_id.restype = ctypes.c_void_p
        self._lib.btf__name_by_offset.restype = ctypes.c_char_p
        address = self._lib.btf__load_vmlinux_btf()
        if address <= 0:
            raise BpfseeError(
                "this kernel has no BTF (/sys/kernel/btf/vmlinux). Boot one built with"
                " CONFIG_DEBUG_INFO_BTF, as the distributions' are."
            )
        self._btf = ctypes.c_void_p(address)

    def close(self) -> None:
        self._lib.btf__free(self._btf)

    def offset(self, structure: str, member: str) -> int:
        name = member if structure in ("sizeof", "function") else structure
        kind = _KIND_FUNCTION if structure == "function" else _KIND_STRUCT
        type_id: int = self._lib.btf__find_by_name_kind(self._btf, name.encode(), kind)
        if type_id > 0:
            if structure == "function":
                return type_id
            if structure == "sizeof":
                return self._describe(type_id)[2]
            for found, offset in self._members(type_id):
                if found == member:
                    return offset
            if member in _OPTIONAL:
                return 0
        raise BpfseeError(
            f"this kernel has no {structure}.{member}. bpfsee needs Linux 6.1 or later, built with"
            " uprobes."
        )

    def _describe(self, type_id: int) -> tuple[int, int, int]:
        address = self._lib.btf__type_by_id(self._btf, type_id)
        _, info, size = _TYPE.unpack(ctypes.string_at(address, _TYPE.size))
        return address + _TYPE.size, info, size

    def _members(self, type_id: int) -> Iterator[tuple[str, int]]:
        address, info, _ = self._describe(type_id)
        table = ctypes.string_at(address, (info & 0xFFFF) * _MEMBER.size)
        for name, member_type, bits in _MEMBER.iter_unpack(table):
            offset = (bits & 0xFFFFFF) // 8  # above that is a bit field's width
            if name:
                yield self._lib.btf__name_by_offset(self._btf, name).decode(), offset
            else:
                yield from ((inner, offset + at) for inner, at in self._members(member_type))
