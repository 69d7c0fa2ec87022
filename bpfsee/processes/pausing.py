"""Pauses the threads of a running process, as far as that goes unnoticed.

A stop cuts a blocked write short, so a thread that is in one, or may be, is left alone.

A child of ours does the tracing. The kernel lets the threads go when that child ends, and a timer
ends it at the limit. So the limit holds even if bpfsee is stopped, or the child is stuck behind
an execve. No stop is ever collected by a wait, since that would take its signal with it.
"""

import contextlib
import errno
import gc
import os
import signal
import socket
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from bpfsee.arch import registers
from bpfsee.linux import SYSCALLS
from bpfsee.processes import procfs
from bpfsee.processes.tracee import WAIT_FOR_THREADS, Tracee

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_CALLS = {number: name for name, number in SYSCALLS.items()}
# After a stop, these return what they have done so far.
_TRANSFERS = frozenset(
    {"write", "writev", "pwritev2", "sendto", "sendmsg", "sendmmsg", "sendfile", "splice"}
    | {"recvmmsg", "io_getevents", "io_pgetevents", "io_uring_enter"}
)
_RECEIVE_FLAGS = {"recvfrom": 3, "recvmsg": 2}  # the argument that may ask for a full buffer

_LOOK_AGAIN_SECONDS = 0.0003
_COMPUTING_NS = 2_000_000  # A thread that runs this long without a sleep is in no blocked write.
_LONGEST_WAIT_SECONDS = 0.5  # for threads to become stoppable, and then to stop
_SHARE_OF_LIMIT = 0.9  # The rest is for letting the threads go.
# However short the limit, the child gets this long to spare the threads that it stopped an EINTR.
_LEAST_LIFE_SECONDS = 0.45
_LETTING_GO = None  # Either side says so before the threads go on.
_THREADS_PER_ROUND = 64


class StoppedThread(NamedTuple):
    tid: int
    registers: "registers.Registers"
    vector_registers: list[int]


class Activity(NamedTuple):
    """What a thread is doing. Two that are equal and asleep show that it didn't run between."""

    sleeps: str
    call: bytes  # as in /proc/PID/syscall

    @classmethod
    def of(cls, tid: int) -> "Activity":
        call = b""
        with contextlib.suppress(PermissionError):
            call = procfs.read(tid, "syscall")
        return cls(procfs.status(tid, "voluntary_ctxt_switches"), call)

    @property
    def is_asleep(self) -> bool:
        return b" " in self.call

    @property
    def arguments(self) -> list[int]:
        return [int(word, 16) for word in self.call.split()[1:-2]]

    @property
    def sp(self) -> int:
        return int(self.call.split()[-2], 16) if self.is_asleep else 0

    @property
    def is_transferring(self) -> bool:
        name = _CALLS.get(int(self.call.split()[0]), "") if self.is_asleep else ""
        if name in _RECEIVE_FLAGS:
            return bool(self.arguments[_RECEIVE_FLAGS[name]] & socket.MSG_WAITALL)
        return name in _TRANSFERS


class _Outcome(NamedTuple):
    began_ns: int
    stopped: list[StoppedThread]
    refusal: str


class Pause:
    """A context manager. Threads in `but` are held by the caller, and are not touched.

    `spares_sleepers` leaves all sleeping threads alone, whose timeouts a stop would start again.
    """

    def __init__(
        self,
        pid: int,
        limit_seconds: float,
        but: Collection[int] = (),
        spares_sleepers: bool = False,
    ) -> None:
        self._pid, self._but, self._spares_sleepers = pid, but, spares_sleepers
        self._seconds = limit_seconds * _SHARE_OF_LIMIT
        self._began_ns = 0
        self._channel: Connection | None = None
        self.stopped: list[StoppedThread] = []
        self.left_alone: dict[int, Activity] = {}
        self.refusal = ""  # why ptrace wasn't allowed
        self.duration_ns = 0

    def __enter__(self) -> "Pause":
        with contextlib.ExitStack() as cleanup:
            if others := [tid for tid in procfs.threads(self._pid) if tid not in self._but]:
                self._start_tracer(cleanup)
                others = procfs.threads(self._pid)
            held = {*self._but, *(thread.tid for thread in self.stopped)}
            self.left_alone = {
                tid: Activity.of(tid)
                for tid in others
                if tid not in held and procfs.has_memory(tid)
            }
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def is_unbroken(self) -> bool:
        """Whether no thread of the process has run since the pause began."""
        if self._channel and self.stopped and self._channel.poll():
            return False  # The limit has passed.
        known = {*self._but, *self.left_alone, *(thread.tid for thread in self.stopped)}
        newcomers = filter(procfs.has_memory, set(procfs.threads(self._pid)) - known)
        return have_slept(self.left_alone) and not any(newcomers)

    def _start_tracer(self, cleanup: contextlib.ExitStack) -> None:
        from multiprocessing.connection import Pipe  # slow to load, and few runs pause a thread

        ours, theirs = Pipe()
        cleanup.enter_context(ours)
        with theirs:
            if not (child := os.fork()):
                ours.close()
                _Tracer(self._pid, self._but, self._spares_sleepers).serve(theirs, self._seconds)
        self._channel, self._began_ns = ours, time.monotonic_ns()
        cleanup.callback(self._release, ours, child)
        with contextlib.suppress(EOFError, OSError):
            self._began_ns, self.stopped, self.refusal = ours.recv()

    def _release(self, channel: "Connection", child: int) -> None:
        ended_ns = self._began_ns + int(max(self._seconds, _LEAST_LIFE_SECONDS) * 1e9)
        with contextlib.suppress(OSError):
            channel.send(_LETTING_GO)
        with contextlib.suppress(EOFError, OSError):
            while not isinstance(news := channel.recv(), int):
                pass
            ended_ns = news
        if self._began_ns:
            self.duration_ns = min(ended_ns, time.monotonic_ns()) - self._began_ns
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)


def have_slept(activities: dict[int, Activity]) -> bool:
    """Whether these threads were all asleep, and haven't woken since."""
    return all(was.is_asleep and Activity.of(tid) == was for tid, was in activities.items())


class _Tracer:
    """Stops the threads and lets them go again. It runs in the forked child."""

    def __init__(self, pid: int, but: Collection[int], spares_sleepers: bool) -> None:
        self._pid, self._spares_sleepers = pid, spares_sleepers
        self._decided = set(but)
        self._awake: dict[int, tuple[str, int]] = {}  # its sleeps, and its CPU time since the last
        self._stopping: list[Tracee] = []
        self._stopped: list[StoppedThread] = []
        self._began_ns = 0
        self._refusal = ""

    def serve(self, channel: "Connection", seconds: float) -> NoReturn:
        try:
            gc.disable()
            os.setsid()  # Ctrl-Z must not stop it.
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGALRM})
            for number in (signal.SIGALRM, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            end = time.monotonic() + seconds
            signal.setitimer(signal.ITIMER_REAL, min(max(seconds, _LEAST_LIFE_SECONDS), 1e6))
            self._stop_threads(min(seconds / 4, _LONGEST_WAIT_SECONDS))
            channel.send(_Outcome(self._began_ns, self._stopped, self._refusal))
            channel.poll(min(max(end - time.monotonic(), 0), 1e6))
            with contextlib.suppress(OSError):
                channel.send(_LETTING_GO)
            self._examine()  # This spares a latecomer its EINTR.
            for thread in self._stopped:
                _let_go(thread.tid)
            channel.send(time.monotonic_ns())
        finally:
            os._exit(0)

    def _stop_threads(self, patience: float) -> None:
        """A thread can start another until it is stopped itself."""
        began = time.monotonic()
        pending: list[int] = []
        while True:
            self._examine()
            waited = time.monotonic() - began
            if waited > patience or self._refusal:
                pending.clear()
            elif not pending:
                pending += [tid for tid in procfs.threads(self._pid) if tid not in self._decided]
            if waited > 2 * patience or not (pending or self._stopping):
                return
            batch, pending = pending[:_THREADS_PER_ROUND], pending[_THREADS_PER_ROUND:]
            for tid in batch:
                self._consider(tid)
            if not batch:
                signal.sigtimedwait({signal.SIGCHLD}, 2 * patience - waited)
            elif not pending and not self._decided.issuperset(self._awake):
                # Nothing tells us when a thread falls asleep.
                signal.sigtimedwait({signal.SIGCHLD}, _LOOK_AGAIN_SECONDS)

    def _consider(self, tid: int) -> None:
        """Stops the thread, or leaves it alone, or leaves that open while it may be in a write."""
        activity = Activity.of(tid)
        if activity.call.startswith(b"running"):
            cpu_ns = int(procfs.read(tid, "schedstat").partition(b" ")[0] or 0)
            sleeps, since_ns = self._awake.get(tid, ("", 0))
            if sleeps != activity.sleeps:
                self._awake[tid] = activity.sleeps, cpu_ns
            if sleeps != activity.sleeps or cpu_ns - since_ns < _COMPUTING_NS:
                return
        self._decided.add(tid)
        # The second look comes last, to leave the thread the least time to start a write.
        latest = activity._replace(call=procfs.read(tid, "syscall")) if activity.call else activity
        if activity.is_asleep and not latest.is_asleep:
            self._decided.remove(tid)
            self._awake.pop(tid, None)
        elif not latest.is_transferring and not (self._spares_sleepers and latest.is_asleep):
            self._interrupt(tid)

    def _interrupt(self, tid: int) -> None:
        tracee = Tracee(tid)
        try:
            tracee.seize()
            tracee.interrupt()
        except OSError as error:
            if procfs.has_memory(tid):
                tracer = procfs.status(tid, "TracerPid")
                is_debugged = tracer not in ("", "0")
                self._refusal = (
                    f"process {tracer} is debugging it"
                    if is_debugged
                    else f"ptrace was refused ({error.strerror})"
                )
        else:
            self._began_ns = self._began_ns or time.monotonic_ns()
            self._stopping.append(tracee)

    def _examine(self) -> None:
        stopping, self._stopping = self._stopping, []
        for tracee in stopping:
            try:
                self._stopped.append(_examined(tracee))
            except ProcessLookupError:
                if procfs.has_memory(tracee.tid):
                    self._stopping.append(tracee)


def _examined(tracee: Tracee) -> StoppedThread:
    general, vector = tracee.registers(), []
    call = _CALLS.get(general.syscall_number)
    if call and call != "close" and general.result == -errno.EINTR:
        # epoll_wait and a few others fail after any stop. Have them go on, as the rest do.
        tracee.set_registers(general.restarting())
    with contextlib.suppress(OSError):  # A pointer can be on its way through a vector register.
        vector = tracee.vector_registers()
    return StoppedThread(tracee.tid, general, vector)


def _let_go(tid: int) -> None:
    """Detaches sooner than our exit would. A thread that stopped for a signal still gets it."""
    with contextlib.suppress(OSError):
        flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT | WAIT_FOR_THREADS
        if stop := os.waitid(os.P_PID, tid, flags):
            Tracee(tid).detach(0 if stop.si_status >> 8 else stop.si_status)
