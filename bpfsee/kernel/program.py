"""One file of bpf/, compiled by BCC: its maps, its functions and their attachments."""

import atexit
import ctypes
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bpfsee.errors import BpfseeError
from bpfsee.kernel import loading
from bpfsee.kernel.bcc import load_bcc
from bpfsee.kernel.btf import kernel_offsets
from bpfsee.kernel.maps import Map
from bpfsee.kernel.shared import MACROS
from bpfsee.kernel.syscall import Command, attributes, bpf
from bpfsee.sources import source_dir

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_KERNEL_OFFSET = re.compile(r"\b[a-z][a-z_]*[a-z]__[a-z][a-z_]*\b")
_CALLBACK = re.compile(r"\bCALLBACK\((?!name\b)(\w+)\)")
_HASH, _ARRAY = 1, 2
_PER_CPU_MAPS = (5, 6)
_PERF_TYPE_SOFTWARE, _PERF_COUNT_SW_CPU_CLOCK = 1, 0


class Program:
    """In the C source, a name such as `task_struct__mm` is that member's offset in this kernel."""

    def __init__(self, source: str, defines: Mapping[str, int]) -> None:
        text = _with_headers(source, ())
        self._callbacks = sorted(set(_CALLBACK.findall(text)))
        numbers = {
            **MACROS,
            **kernel_offsets(_KERNEL_OFFSET.findall(text)),
            **{f"CALLBACK_{name}": number for number, name in enumerate(self._callbacks)},
            **defines,
        }
        self._bcc = _compile(text, [f"-D{name}={int(value)}" for name, value in numbers.items()])
        self._maps: dict[str, Map] = {}
        self._functions: dict[tuple[str, int], int] = {}
        self._attachments: list[int] = []
        self._receivers: dict[str, Callable[[bytes], None]] = {}

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Map:
        if name not in self._maps:
            bcc, module, encoded = load_bcc(), self._bcc.module, name.encode()
            table = self._bcc[encoded]
            is_per_cpu = bcc.lib.bpf_table_type_id(module, table.map_id) in _PER_CPU_MAPS
            self._maps[name] = Map(
                table.map_fd,
                table.Key,
                table.sLeaf if is_per_cpu else table.Leaf,
                bcc.lib.bpf_table_max_entries_id(module, table.map_id),
                len(bcc.utils.get_possible_cpus()) if is_per_cpu else None,
            )
        return self._maps[name]

    def function(self, name: str, kind: int, attach_type: int = 0, flags: int = 0) -> int:
        """The descriptor of a loaded function."""
        if (name, attach_type) not in self._functions:
            code, starts = loading.join_callbacks(self._code(name), self._callbacks, self._code)
            fd = loading.load(name, code, starts, kind, attach_type, flags)
            self._functions[name, attach_type] = fd
        return self._functions[name, attach_type]

    def run_once(self, name: str) -> None:
        fd = self.function(name, loading.RAW_TRACEPOINT)
        bpf(Command.PROG_TEST_RUN, attributes("I76x", fd))

    def attach_tracepoint(self, tracepoint: str, name: str) -> None:
        encoded, fd = tracepoint.encode(), self.function(name, loading.RAW_TRACEPOINT)
        self._attachments.append(bpf(Command.RAW_TRACEPOINT_OPEN, attributes("QI4x", encoded, fd)))

    def attach_cpu_clock(self, name: str, period_ns: int) -> None:
        bcc, fd = load_bcc(), self.function(name, loading.PERF_EVENT)
        for cpu in bcc.utils.get_online_cpus():
            clock = (_PERF_TYPE_SOFTWARE, _PERF_COUNT_SW_CPU_CLOCK)
            event = bcc.lib.bpf_attach_perf_event(fd, *clock, period_ns, 0, -1, cpu, -1)
            if event < 0:
                raise BpfseeError(f"can't sample CPU {cpu}: {os.strerror(ctypes.get_errno())}.")
            self._attachments.append(event)

    def read_ring(self, name: str, receive: Callable[[bytes], None]) -> None:
        """Has `consume()` pass on each record. The map's descriptor is readable when any waits."""

        def copy(_: Any, address: int, size: int) -> None:
            self._receivers[name](ctypes.string_at(address, size))

        if name not in self._receivers:
            self._bcc[name.encode()].open_ring_buffer(copy)
        self._receivers[name] = receive

    def consume(self) -> None:
        self._bcc.ring_buffer_consume()

    def clear(self) -> None:
        """Empties the maps, for another trace."""
        bcc, module = load_bcc(), self._bcc.module
        for index in range(bcc.lib.bpf_num_tables(ctypes.c_void_p(module))):
            kind = bcc.lib.bpf_table_type_id(module, index)
            if kind in (_HASH, _ARRAY):
                table = self[_table_name(module, index)]
                keys, values = table.items()
                if kind == _HASH:
                    table.delete_many(keys)
                else:
                    table.put_many(keys, np.zeros_like(values))

    def detach(self) -> None:
        while self._attachments:
            os.close(self._attachments.pop())

    def close(self) -> None:
        self.detach()
        while self._functions:
            os.close(self._functions.popitem()[1])
        self._bcc.cleanup()
        atexit.unregister(self._bcc.cleanup)

    def _code(self, name: str) -> bytes:
        code: bytes = self._bcc.dump_func(name.encode())
        return code


def _table_name(module: int, index: int) -> str:
    name_of = load_bcc().lib.bpf_table_name
    name_of.restype = ctypes.c_char_p
    name: bytes = name_of(ctypes.c_void_p(module), ctypes.c_size_t(index))
    return name.decode()


def _with_headers(name: str, outer: tuple[str, ...]) -> str:
    """BCC translates map calls in the main file only, so headers are put in their places."""
    guard = name.replace(".", "_").upper()
    text = (source_dir("bpf") / name).read_text()
    body = _INCLUDE.sub(lambda match: _with_headers(match[1], (*outer, name)), text)
    return f"#ifndef {guard}\n#define {guard}\n{body}#endif\n" if outer else body


def _compile(text: str, flags: list[str]) -> Any:
    bcc = load_bcc()
    before = os.environ.get("BCC_KERNEL_SOURCE")
    os.environ["BCC_KERNEL_SOURCE"] = str(source_dir("bpf") / "headers")
    try:
        return bcc.BPF(text=text.encode(), cflags=["-Wall", "-Werror", "-Wno-unused", *flags])
    except Exception:  # BCC raises nothing narrower, and has printed the details
        raise BpfseeError("BCC couldn't build its program. `bpfsee doctor` says why.") from None
    finally:
        if before is None:
            del os.environ["BCC_KERNEL_SOURCE"]
        else:
            os.environ["BCC_KERNEL_SOURCE"] = before
