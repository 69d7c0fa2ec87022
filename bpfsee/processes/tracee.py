"""The ptrace requests for one thread. They raise ProcessLookupError unless it is stopped."""

import contextlib
import ctypes
import enum
import functools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from bpfsee.arch import registers as cpu
from bpfsee.arch.stopped import Place
from bpfsee.linux import check, libc, pidfd_getfd, pidfd_open
from bpfsee.processes import procfs

WAIT_FOR_THREADS = 0x40000000  # __WALL, without which a wait sees only main threads

_CONT, _DETACH, _SYSCALL = 7, 17, 24
_GETEVENTMSG, _GETSIGINFO, _GETREGSET, _SETREGSET = 0x4201, 0x4202, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _LISTEN, _GET_SYSCALL_INFO = 0x4206, 0x4207, 0x4208, 0x420E
_SYSCALL_INFO, _AT_EXIT = struct.Struct("B7xQQq"), 2

_ptrace = libc["ptrace"]
_ptrace.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_ptrace.restype = ctypes.c_long


class PtraceEvent(enum.IntEnum):
    FORK = 1
    VFORK = 2
    CLONE = 3
    EXEC = 4
    EXIT = 6
    STOP = 128


class SyscallStop(NamedTuple):
    is_exit: bool
    pc: int
    sp: int
    result: int  # only at an exit


class Tracee:
    """Only the thread that seized it may use it. The kernel lets it go when that thread ends."""

    def __init__(self, tid: int) -> None:
        self.tid = tid

    @functools.cached_property
    def pid(self) -> int:
        return int(procfs.status(self.tid, "Tgid") or 0)

    def seize(self, *events: PtraceEvent) -> None:
        """It runs on. From now on it stops at these events, and at each signal."""
        mark_syscall_stops = 1
        self._request(_SEIZE, 0, sum(1 << event for event in events) | mark_syscall_stops)

    def interrupt(self) -> None:
        self._request(_INTERRUPT)

    def resume(self, signal: int = 0, *, to_syscall: bool = False) -> None:
        self._request(_SYSCALL if to_syscall else _CONT, 0, signal)

    def stay_stopped(self) -> None:
        """After a stop by job control, it waits for SIGCONT as it would without a tracer."""
        self._request(_LISTEN)

    def detach(self, signal: int = 0) -> None:
        self._request(_DETACH, 0, signal)

    def registers(self) -> cpu.Registers:
        return cpu.Registers.of(self)

    def set_registers(self, registers: cpu.Registers) -> None:
        registers.give_to(self)

    def vector_registers(self) -> list[int]:
        words = (ctypes.c_int64 * cpu.VECTOR_WORDS)()
        self.read_set(cpu.VECTOR_SET, words)
        return list(words)

    def read_set(self, which: int, place: Place) -> None:
        self._move_set(_GETREGSET, which, place)

    def write_set(self, which: int, place: Place) -> None:
        self._move_set(_SETREGSET, which, place)

    def event_message(self) -> int:
        """At an exit, the wait status. At an exec, the number that the thread had before."""
        message = ctypes.c_ulong()
        self._request(_GETEVENTMSG, 0, ctypes.byref(message))
        return message.value

    def signal_code(self) -> int:
        """The `si_code` of the signal that it stopped for."""
        information = (ctypes.c_int * 32)()
        self._request(_GETSIGINFO, 0, information)
        return int(information[2])

    def syscall_stop(self) -> SyscallStop:
        information = ctypes.create_string_buffer(_SYSCALL_INFO.size)
        self._request(_GET_SYSCALL_INFO, len(information), information)
        moment, *rest = _SYSCALL_INFO.unpack(information.raw)
        return SyscallStop(moment == _AT_EXIT, *rest)

    def read(self, address: int, size: int) -> bytes:
        return procfs.read_memory(self.tid, address, size)

    def write(self, address: int, data: bytes) -> None:
        """It can write to code too, of which the process then gets a page of its own."""
        with open(f"/proc/{self.tid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    @contextlib.contextmanager
    def borrow(self, descriptor: int) -> Iterator[int]:
        """Gives a descriptor of our own for one that its process has open."""
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, process := pidfd_open(self.pid))
            opened.callback(os.close, copy := pidfd_getfd(process, descriptor))
            yield copy

    def _move_set(self, request: int, which: int, place: Place) -> None:
        room = (ctypes.c_size_t * 2)(ctypes.addressof(place), ctypes.sizeof(place))
        self._request(request, which, room)

    def _request(self, request: int, address: object = 0, data: object = 0) -> None:
        check(_ptrace(request, self.tid, address, data))
