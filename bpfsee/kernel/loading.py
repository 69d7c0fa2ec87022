"""Hands compiled functions to the kernel, with the callbacks and flags that BCC's loader lacks."""

import ctypes
import errno
import os
import struct
from collections.abc import Callable, Sequence

from bpfsee.errors import BpfseeError
from bpfsee.kernel.syscall import Command, attributes, bpf

KPROBE, PERF_EVENT, RAW_TRACEPOINT = 2, 7, 17  # program types; uprobes use the first
SLEEPABLE = 1 << 4

_INSTRUCTION = struct.Struct("<BBhi")
_LOAD_WIDE, _PSEUDO_FUNC = 0x18, 4
_LOG_BYTES = 16 << 20

# The kernel wants each function of a program to have a BTF type. All get this: `static void f()`.
_TYPES = struct.pack("<6I", 0, 13 << 24, 0, 1, 12 << 24, 1)
_NAMES = b"\0f\0"
_BTF = struct.pack("<HBB5I", 0xEB9F, 1, 0, 24, 0, len(_TYPES), len(_TYPES), len(_NAMES))
_FUNCTION_TYPE = 2


def join_callbacks(
    main: bytes, callbacks: Sequence[str], code_of: Callable[[str], bytes]
) -> tuple[bytes, list[int]]:
    """Appends the callbacks that `main` names by number. Also gives where each function starts."""
    code = bytearray(main)
    starts: dict[int, int] = {}
    index = 0
    while index * _INSTRUCTION.size < len(code):
        opcode, registers, _, number = _INSTRUCTION.unpack_from(code, index * _INSTRUCTION.size)
        if opcode == _LOAD_WIDE and registers >> 4 == _PSEUDO_FUNC:
            if number not in starts:
                starts[number] = len(code) // _INSTRUCTION.size
                code += code_of(callbacks[number])
            distance = starts[number] - index - 1
            _INSTRUCTION.pack_into(code, index * _INSTRUCTION.size, opcode, registers, 0, distance)
        index += 1
    return bytes(code), [0, *starts.values()]


def load(
    name: str, code: bytes, starts: list[int], kind: int, attach_type: int = 0, flags: int = 0
) -> int:
    btf = _BTF + _TYPES + _NAMES
    functions = b"".join(struct.pack("<II", start, _FUNCTION_TYPE) for start in starts)
    licence = b"GPL"  # the kernel keeps its tracing helpers for such programs
    label = struct.unpack("<2Q", f"bpfsee_{name}"[:15].encode().ljust(16, b"\0"))

    def attempt(btf_fd: int, log: "ctypes.Array[ctypes.c_char] | None") -> int:
        logging = (1, len(log), log) if log else (0, 0, 0)
        head = (kind, len(code) // _INSTRUCTION.size, code, licence, *logging, 0, flags, *label)
        tail = (0, attach_type, btf_fd, 8, functions, len(starts))
        while True:
            try:
                return bpf(Command.PROG_LOAD, attributes("IIQQIIQIIQQIIIIQI4x", *head, *tail))
            except BlockingIOError:  # a signal interrupted the verifier
                continue

    btf_fd = bpf(Command.BTF_LOAD, attributes("QQIII4x", btf, 0, len(btf), 0, 0))
    try:
        return attempt(btf_fd, None)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENOMEM):
            raise
        log = ctypes.create_string_buffer(_LOG_BYTES)
        try:
            return attempt(btf_fd, log)
        except OSError:
            reason = " ".join(log.value.decode().splitlines()[-3:-1]) or error.strerror
        raise BpfseeError(
            f"the kernel refused the BPF program {name}: {reason}\n"
            "bpfsee needs Linux 6.1 or later; `bpfsee doctor` says more."
        ) from None
    finally:
        os.close(btf_fd)
