"""Hands compiled maps and functions to the kernel, with what BCC's own loader lacks: callbacks,
sleepable programs, and code from an earlier run."""

import ctypes
import errno
import os
import struct
from collections.abc import Mapping

import numpy as np

from bpfsee.engines.probes.kernel.btf import kernel_offsets
from bpfsee.engines.probes.kernel.compiler import Compiled
from bpfsee.engines.probes.kernel.syscall import Command, attributes, bpf
from bpfsee.errors import BpfseeError

KPROBE, TRACEPOINT, PERF_EVENT, RAW_TRACEPOINT = 2, 5, 7, 17  # program types; uprobes use the first
TRACING, TASK_ITERATOR = 26, 28  # a program type, and its attach type
SLEEPABLE = 1 << 4
RETURN_ZERO = bytes.fromhex("b700000000000000 9500000000000000")  # a program to try things with

_RING_BUFFER, _TASK_STORAGE = 27, 29
_INSTRUCTION = np.dtype(
    [("opcode", "u1"), ("registers", "u1"), ("offset", "<i2"), ("value", "<i4")]
)
_LOAD_WIDE, _PSEUDO_MAP_FD, _PSEUDO_FUNC = 0x18, 1, 4
# Since Linux 6.13 a program's stack is kept per CPU, where a thread that is preempted in a uprobe
# has it overwritten by the next. Programs with a tail call are spared, even one that never runs.
_USE_THREADS_STACK = bytes.fromhex(
    "b700000000000000"  # r0 = 0
    "1500010000000000"  # if r0 == 0, skip one
    "850000000c000000"  # call bpf_tail_call
)
_LOG_BYTES = 16 << 20
_ADVICE = "bpfsee needs Linux 6.1 or later; `bpfsee doctor` says more."

# The kernel wants BTF types for functions and for task storage, but any will do.
_INT_TYPE, _BYTES_TYPE, _FUNCTION_TYPE = 1, 3, 5


def create_map(name: str, kind: int, key: int, value: int, capacity: int, flags: int) -> int:
    """`key` and `value` are sizes."""
    sizes = (0, 0) if kind == _RING_BUFFER else (key, value)
    btf = _load_types(value) if kind == _TASK_STORAGE else 0
    types = (btf, _INT_TYPE, _BYTES_TYPE) if btf else (0, 0, 0)
    fields = (kind, *sizes, capacity, flags, 0, 0, *_label(name), 0, *types)
    try:
        return bpf(Command.MAP_CREATE, attributes("7I2Q4I4x", *fields))
    except OSError as error:
        advice = "Lower its limit." if error.errno in (errno.ENOMEM, errno.E2BIG) else _ADVICE
        raise BpfseeError(
            f"the kernel refused the table {name}: {error.strerror}. {advice}"
        ) from None
    finally:
        if btf:
            os.close(btf)


def assemble(compiled: Compiled, name: str, fds: Mapping[int, int]) -> tuple[bytes, list[int]]:
    """A function followed by its callbacks, and where each starts. `fds` renumbers the maps."""
    names, starts = [name], [0]
    parts: list[bytes] = []
    for function in names:
        code = np.frombuffer(compiled.functions[function], _INSTRUCTION).copy()
        for index in np.flatnonzero(code["opcode"] == _LOAD_WIDE).tolist():
            meaning, number = code["registers"][index] >> 4, int(code["value"][index])
            if meaning == _PSEUDO_MAP_FD:
                code["value"][index] = fds[number]
            elif meaning == _PSEUDO_FUNC:
                if compiled.callbacks[number] not in names:
                    last_size = len(compiled.functions[names[-1]]) // _INSTRUCTION.itemsize
                    starts.append(starts[-1] + last_size)
                    names.append(compiled.callbacks[number])
                target = starts[names.index(compiled.callbacks[number])]
                code["value"][index] = target - starts[len(parts)] - index - 1
        parts.append(code.tobytes())
    return b"".join(parts), starts


def load(
    name: str, code: bytes, starts: list[int], kind: int, attach_type: int = 0, flags: int = 0
) -> int:
    if kind == KPROBE:
        code, added = _USE_THREADS_STACK + code, len(_USE_THREADS_STACK) // _INSTRUCTION.itemsize
        starts = [0, *(start + added for start in starts[1:])]
    functions = b"".join(struct.pack("<II", start, _FUNCTION_TYPE) for start in starts)
    licence = b"GPL"  # the kernel keeps its tracing helpers for such programs
    hook = 0
    if attach_type == TASK_ITERATOR:
        [hook] = kernel_offsets(["function__bpf_iter_task"]).values()
    btf = _load_types(1)

    def attempt(log: "ctypes.Array[ctypes.c_char] | None") -> int:
        logging = (1, len(log), log) if log else (0, 0, 0)
        head = (kind, len(code) // _INSTRUCTION.itemsize, code, licence, *logging, 0, flags)
        tail = (*_label(f"bpfsee_{name}"), 0, attach_type, btf, 8, functions, len(starts), hook)
        while True:
            try:
                return bpf(Command.PROG_LOAD, attributes("IIQQIIQIIQQIIIIQI16xI", *head, *tail))
            except BlockingIOError:  # a signal interrupted the verifier
                continue

    try:
        return attempt(None)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENOMEM):
            raise
        log = ctypes.create_string_buffer(_LOG_BYTES)
        try:
            return attempt(log)
        except OSError:
            reason = " ".join(log.value.decode().splitlines()[-3:-1]) or error.strerror
        raise BpfseeError(f"the kernel refused the program {name}: {reason}\n{_ADVICE}") from None
    finally:
        os.close(btf)


def _load_types(array_bytes: int) -> int:
    integer, array, prototype, function = (kind << 24 for kind in (1, 3, 13, 12))
    words = (
        *(1, integer, 4, 1 << 24 | 32),  # signed
        *(1, integer, 1, 8),
        *(0, array, 0, 2, _INT_TYPE, array_bytes),
        *(0, prototype, 0),
        *(1, function, 4),
    )
    types, names = struct.pack(f"<{len(words)}I", *words), b"\0f\0"
    btf = struct.pack("<HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names))
    btf += types + names
    return bpf(Command.BTF_LOAD, attributes("QQIII4x", btf, 0, len(btf), 0, 0))


def _label(name: str) -> tuple[int, ...]:
    return struct.unpack("<2Q", name[:15].encode().ljust(16, b"\0"))
