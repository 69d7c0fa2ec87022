"""Brief holds with ptrace: of a fork's child, and of all threads for a scan.

A thread of ours does the tracing, and the kernel lets everything go when that thread ends, as it
does if bpfsee is killed. No stop is ever waited for, since that would take its signal with it.
"""

import contextlib
import ctypes
import errno
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

from bpfsee.errors import BpfseeError
from bpfsee.linux import SYSCALLS, syscall
from bpfsee.processes import procfs

_SYS_CLOSE, _SYS_PTRACE = SYSCALLS["close"], SYSCALLS["ptrace"]
_POKEUSER, _CONT, _GETREGS = 6, 7, 12
_GETEVENTMSG, _GETSIGINFO, _GETREGSET, _SEIZE, _INTERRUPT = 0x4201, 0x4202, 0x4204, 0x4206, 0x4207
_TRACE_FORKS = 0x2 | 0x4
_EVENT_FORK, _EVENT_VFORK = 1, 2
_NT_X86_XSTATE, _VECTOR_WORDS = 0x202, 336  # up to the end of AVX-512's registers
_RAX, _ORIG_RAX, _RSP, _FS_BASE, _REGISTERS = 10, 15, 19, 21, 27
_RESTART_UNLESS_HANDLED = -514
_NAP_SECONDS = 50e-6
_LONGEST_SEIZE_SECONDS = 0.05

_T = TypeVar("_T")


class PauseError(BpfseeError):
    pass


class StoppedThread(NamedTuple):
    tid: int
    sp: int
    thread_pointer: int
    registers: list[int]


@contextlib.contextmanager
def paused(
    pid: int, limit_seconds: float, release: Callable[[int], object], but: int = 0
) -> Iterator[list[StoppedThread]]:
    """Stops every thread of a process, or all `but` one. `release` ends a thread's hold, in which
    it could not stop."""
    deadline = time.monotonic() + limit_seconds
    with contextlib.closing(_Tracer()) as tracer:
        try:
            yield tracer.run(lambda: _stop_threads(pid, but, release, deadline))
        finally:
            if tracer.is_abandoned:
                threading.Thread(target=_reap_threads, args=(pid, tracer), daemon=True).start()


class Parking:
    """Has a held thread stop as soon as it is released, until `close()`. Raises PauseError."""

    def __init__(self, tid: int) -> None:
        with contextlib.ExitStack() as cleanup:
            self._tid, self._tracer = tid, cleanup.enter_context(contextlib.closing(_Tracer()))
            if not self._tracer.run(self._seize):
                raise PauseError(f"thread {tid} has gone")
            self.close = cleanup.pop_all().close

    def forked_child(self, limit_seconds: float) -> int:
        """Lets it go on to its fork, and stops the child at birth. Gives 0 on failure."""
        deadline = time.monotonic() + limit_seconds
        return self._tracer.run(lambda: _await_fork(self._tid, deadline))

    def _seize(self) -> bool:
        return _interrupt(self._tid, _TRACE_FORKS, lambda: not self._tracer.is_abandoned)


class _Tracer:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._tid = self._thread.submit(threading.get_native_id).result()
        self.is_abandoned = False

    def run(self, work: Callable[[], _T]) -> _T:
        """No thread can be seized while another of its process is in execve. That may itself be
        waiting for us, to let it open its loader or to release a thread, so we don't wait."""
        job = self._thread.submit(work)
        while wait([job], _LONGEST_SEIZE_SECONDS).not_done:
            if procfs.read(self._tid, "syscall").startswith(b"%d %#x " % (_SYS_PTRACE, _SEIZE)):
                self.is_abandoned = True
                raise PauseError("it is starting another program")
        return job.result()

    def close(self) -> None:
        self._thread.shutdown(wait=not self.is_abandoned)
        # Python calls it ended a little before the kernel lets its tracees go.
        while not self.is_abandoned and self.is_alive():
            time.sleep(_NAP_SECONDS)

    def is_alive(self) -> bool:
        return os.path.exists(f"/proc/self/task/{self._tid}")


def _reap_threads(pid: int, tracer: _Tracer) -> None:
    """An execve waits for the end of the threads that were seized before it began."""
    while tracer.is_alive():
        for tid in procfs.threads(pid):
            if tid != pid and procfs.stat(tid)[:1] == [b"Z"]:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(tid, os.WNOHANG)
        time.sleep(_LONGEST_SEIZE_SECONDS)


def _ptrace(request: int, tid: int, address: object = 0, data: object = 0) -> None:
    syscall("ptrace", request, tid, address, data)


def _await_fork(tid: int, deadline: float) -> int:
    information, child = (ctypes.c_int * 32)(), ctypes.c_ulong()
    while time.monotonic() < deadline and procfs.has_memory(tid):
        with contextlib.suppress(ProcessLookupError):  # it hasn't stopped yet
            _ptrace(_GETSIGINFO, tid, 0, information)
            number, _, code = information[:3]
            if code >> 8 in (_EVENT_FORK, _EVENT_VFORK):
                _ptrace(_GETEVENTMSG, tid, 0, ctypes.byref(child))
                break
            if code >> 8 > 0 and number != signal.SIGTRAP:  # job control
                break
            _ptrace(_CONT, tid, 0, 0 if code >> 8 > 0 else number)
        time.sleep(_NAP_SECONDS)
    return child.value


def _stop_threads(
    pid: int, but: int, release: Callable[[int], object], deadline: float
) -> list[StoppedThread]:
    seen = {but}
    stopped: list[StoppedThread] = []
    trouble: PauseError | None = None

    def is_on_its_way(tid: int) -> bool:
        try:
            stopped.append(_examine(tid))
        except ProcessLookupError:
            release(tid)
            return procfs.has_memory(tid)
        return False

    # A thread can start another until it is stopped itself.
    while not trouble and (fresh := [tid for tid in procfs.threads(pid) if tid not in seen]):
        seen.update(fresh)
        waiting: list[int] = []
        try:
            for tid in filter(_interrupt, fresh):
                waiting.append(tid)
        except PauseError as error:
            trouble = error
        # Even on the way to failure, each is examined: that is what spares it an EINTR.
        while waiting := list(filter(is_on_its_way, waiting)):
            if time.monotonic() > deadline:
                raise PauseError(f"thread {waiting[0]} did not stop in time")
            time.sleep(_NAP_SECONDS)
    if trouble:
        raise trouble
    return stopped


def _interrupt(tid: int, options: int = 0, is_wanted: Callable[[], bool] = lambda: True) -> bool:
    try:
        _ptrace(_SEIZE, tid, 0, options)
        if is_wanted():
            _ptrace(_INTERRUPT, tid)
    except OSError as error:
        if procfs.has_memory(tid):
            tracer = procfs.status(tid, "TracerPid")
            is_debugged = tracer not in ("", "0")
            raise PauseError(
                f"process {tracer} is debugging it" if is_debugged else f"ptrace: {error.strerror}"
            ) from None
        return False
    return True


def _examine(tid: int) -> StoppedThread:
    general, vector = (ctypes.c_int64 * _REGISTERS)(), (ctypes.c_int64 * _VECTOR_WORDS)()
    _ptrace(_GETREGS, tid, 0, general)
    if general[_ORIG_RAX] not in (-1, _SYS_CLOSE) and general[_RAX] == -errno.EINTR:
        # epoll_wait and a few others fail after any stop. Have them go on, as the rest do.
        _ptrace(_POKEUSER, tid, 8 * _RAX, _RESTART_UNLESS_HANDLED)
    with contextlib.suppress(OSError):  # a pointer can be on its way through a vector register
        room = (ctypes.c_size_t * 2)(ctypes.addressof(vector), ctypes.sizeof(vector))
        _ptrace(_GETREGSET, tid, _NT_X86_XSTATE, room)
    return StoppedThread(tid, general[_RSP], general[_FS_BASE], [*general, *vector])
