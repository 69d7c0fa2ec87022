"""Has BCC compile a file of bpf/. That takes half a second, so the outcome is cached."""

import ast
import ctypes
import mmap
import os
import re
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import dtype_to_descr

from bpfsee import arch
from bpfsee.binaries import cache
from bpfsee.binaries.worker import WorkerError, run_isolated
from bpfsee.engines.probes.kernel.bcc import load_bcc
from bpfsee.engines.probes.kernel.btf import kernel_offsets
from bpfsee.engines.probes.kernel.shared import MACROS
from bpfsee.errors import BpfseeError
from bpfsee.linux import SYSCALLS, libc, memfd_create
from bpfsee.processes import memory_limit
from bpfsee.processes.bpf_rights import obstacle_to_bpf
from bpfsee.sources import source_dir

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_KERNEL_OFFSET = re.compile(r"\b[a-z][a-z_]*[a-z]__[a-z][a-z0-9_]*\b")
_SYSCALL = re.compile(r"\bSYS_([A-Z0-9_]+)")
_CALLBACK = re.compile(r"\bCALLBACK\((?!name\b)(\w+)\)")
_WARNINGS = ["-Wall", "-Werror", "-Wno-unused"]
_FAILED = b"failed: "
_AT_RANDOM = 25
_MOST_COMPLAINT_BYTES = 4000

_compiled: dict[str, bytes] = {}


class MapDeclaration(NamedTuple):
    name: str
    kind: int
    key: Any  # as numpy describes a type
    value: Any
    capacity: int
    flags: int
    fd: int  # by which the compiled code refers to it


class Compiled(NamedTuple):
    functions: dict[str, bytes]
    callbacks: list[str]  # in the order of their numbers in the code
    maps: list[MapDeclaration]


def compile_source(source: str, defines: Mapping[str, int]) -> Compiled:
    """In the C source, a name such as `task_struct__mm` is that member's offset in this kernel,
    and one such as `SYS_MMAP` is that system call's number."""
    if obstacle := obstacle_to_bpf():
        raise BpfseeError(obstacle)
    text = _with_headers(source, is_header=False)
    callbacks = sorted(set(_CALLBACK.findall(text)))
    numbers = {
        "PAGE_SIZE": mmap.PAGESIZE,
        "ADDRESS_BITS": libc.getauxval(_AT_RANDOM).bit_length(),  # That lies on the stack.
        **{f"SYS_{name}": SYSCALLS[name.lower()] for name in _SYSCALL.findall(text)},
        **MACROS,
        **kernel_offsets(_KERNEL_OFFSET.findall(text)),
        **{f"CALLBACK_{name}": number for number, name in enumerate(callbacks)},
        **defines,
    }
    flags = [f"-D{name}={int(value)}" for name, value in numbers.items()]
    makers = [Path(__file__), *sorted(source_dir("bpf").glob("headers/**/*.h"))]
    key = repr((text, flags, load_bcc().__version__, [path.read_bytes() for path in makers]))
    if key not in _compiled:  # in case the cache can't be written
        _compiled[key] = cache.cached("bpf", key, lambda: _compile_apart(text, flags))
    functions, maps = ast.literal_eval(_compiled[key].decode())
    return Compiled(functions, callbacks, [MapDeclaration(*each) for each in maps])


def _with_headers(name: str, is_header: bool = True) -> str:
    """BCC translates map calls in the main file only, so headers are put in their places."""
    guard = re.sub(r"\W", "_", name).upper()
    text = (source_dir("bpf") / re.sub(r"^arch\b", f"arch/{arch.NAME}", name)).read_text()
    body = _INCLUDE.sub(lambda match: _with_headers(match[1]), text)
    return f"#ifndef {guard}\n#define {guard}\n{body}#endif\n" if is_header else body


def _compile_apart(text: str, flags: list[str]) -> bytes:
    """In a child, since BCC needs a folder and an environment of its own, and keeps its memory."""
    try:
        outcome = run_isolated(lambda: _compile(text, flags))
    except WorkerError:
        outcome = _FAILED + b"It crashed, or ran out of memory."
    if outcome.startswith(_FAILED):
        said = outcome.removeprefix(_FAILED).decode(errors="replace").strip()
        raise BpfseeError(memory_limit.explanation() or f"BCC couldn't build its program:\n{said}")
    return outcome


def _compile(text: str, flags: list[str]) -> bytes:
    signal.alarm(0)  # The source is our own, and an emulated machine needs minutes.
    os.dup2(memfd_create("complaints"), 2)
    # BCC looks for headers in the current folder first, and that may be anyone's.
    os.environ["BCC_KERNEL_SOURCE"] = headers = str(source_dir("bpf") / "headers")
    os.chdir(headers)
    bcc = load_bcc()
    try:
        built = bcc.BPF(text=text.encode(), cflags=[*_WARNINGS, *flags])
    except Exception:  # BCC raises nothing narrower, and has printed the details.
        return _FAILED + os.pread(2, _MOST_COMPLAINT_BYTES, 0)
    lib, module = bcc.lib, built.module
    names = [lib.bpf_function_name(module, n) for n in range(lib.bpf_num_functions(module))]
    tables = range(lib.bpf_num_tables(ctypes.c_void_p(module)))
    functions = {name.decode(): built.dump_func(name) for name in names}
    return repr((functions, [tuple(_declaration(built, table)) for table in tables])).encode()


def _declaration(built: Any, table: int) -> MapDeclaration:
    lib, module = load_bcc().lib, built.module
    lib.bpf_table_name.restype = ctypes.c_char_p
    name = lib.bpf_table_name(ctypes.c_void_p(module), ctypes.c_size_t(table))
    key, value = (
        dtype_to_descr(np.dtype(built._decode_table_type(ast.literal_eval(layout.decode()))))
        for layout in (lib.bpf_table_key_desc(module, name), lib.bpf_table_leaf_desc(module, name))
    )
    return MapDeclaration(
        name.decode(),
        lib.bpf_table_type_id(module, table),
        key,
        value,
        lib.bpf_table_max_entries_id(module, table),
        lib.bpf_table_flags_id(module, table),
        lib.bpf_table_fd(module, name),
    )
