"""Copies a process's memory at the one moment when its blocks can be judged."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.heap.capture import Capture, capture_held, capture_running
from bpfsee.analysis.heap.memory import ScanError
from bpfsee.analysis.heap.process import ProcessMemory
from bpfsee.analysis.heap.stacks import ThreadRoots
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.kernel.priority import go_first
from bpfsee.engines.probes.kernel.program import Program
from bpfsee.engines.probes.leaks.accounts import Accounts
from bpfsee.processes import procfs, ptrace
from bpfsee.processes.descriptor_limit import require_spare_descriptors
from bpfsee.processes.keeper import MemoryKeeper

_MOST_KEPT = 256  # each takes a thread and five descriptors
_LONGEST_WAIT_SECONDS = 0.2  # for dying threads to go
_LONGEST_EXIT_PAUSE_SECONDS = 1


class Capturer:
    """Its methods raise ScanError or PauseError with the reason why there is no capture."""

    def __init__(self, program: Program, accounts: Accounts) -> None:
        self._registers, self._holds = program["last_registers"], program["holds"]
        self._accounts = accounts
        self._kept: dict[Image, tuple[ProcessMemory, MemoryKeeper]] = {}
        # Starting one takes longer than keeping does.
        self._threads = ThreadPoolExecutor(_MOST_KEPT, initializer=go_first)
        self._program = program
        self._pauses_ns: list[list[int]] = []

    def keep_memory(self, image: Image) -> None:
        """In case a signal kills it."""
        if image.code and image not in self._kept and len(self._kept) < _MOST_KEPT:
            with contextlib.suppress(OSError, ScanError):
                require_spare_descriptors(share=0.75)
                memory = ProcessMemory(image.pid)
                tid = procfs.live_thread(image.pid) or image.pid
                self._kept[image] = memory, MemoryKeeper(tid, image.code[0].start, self._threads)

    def keeps(self, image: Image) -> bool:
        return image in self._kept

    def let_go(self, image: Image) -> None:
        """Promptly: kept memory also keeps its executable busy, and locks on its mapped files."""
        if kept := self._kept.pop(image, None):
            kept[1].release()
            kept[0].close()

    def close(self) -> None:
        for image in list(self._kept):
            self.let_go(image)
        self._threads.shutdown()

    def at_exit(self, image: Image, tid: int, release: Callable[[], None]) -> Capture:
        """Its thread `tid` is held at _exit."""
        if procfs.threads(image.pid) == [tid]:
            return self._capture(image, image.pid, self._noted(image, tid))
        limit = _LONGEST_EXIT_PAUSE_SECONDS
        with ptrace.paused(image.pid, limit, self._holds.delete, but=tid) as others:
            roots = self._noted(image, tid) + self._stopped(image, others, but=tid)
            capture = self._capture(image, image.pid, roots)
            if not capture.needs_process:
                # They stay stopped until its exit kills them, so none can allocate or notice.
                self.let_go(image)
                release()
                _wait_until(lambda: not procfs.has_memory(tid))
        return capture

    def running(self, image: Image, max_pause: float) -> Capture:
        try:
            capture = capture_running(
                image.pid,
                max_pause,
                peek=lambda: self._peek(image),
                before_copy=lambda: self._accounts.close(image),
            )
        except ScanError:
            if procfs.live_thread(image.pid):
                raise
            return self.after_death(image)
        self._pauses_ns.append(capture.pauses_ns)  # The list grows while a stream is scanned.
        return capture

    @property
    def pauses_ns(self) -> list[int]:
        return [pause for pauses in self._pauses_ns for pause in pauses]

    def _peek(self, image: Image) -> dict[int, ThreadRoots]:
        """The registers with which each thread last entered the kernel."""
        layout = self._program["peeked_layout"].value
        rows = np.frombuffer(self._program.visit_tasks("peek_at_thread"), layout)
        threads = {
            int(row["tid"]): _roots_of(row["last"]) for row in rows[rows["pid"] == image.pid]
        }
        if not procfs.has_memory(image.pid):  # The main thread has exited.
            threads.pop(image.pid, None)
            for noted in self._noted(image, image.pid):
                threads[image.pid] = noted
        return {tid: roots._replace(tid=tid) for tid, roots in threads.items()}

    def after_death(self, image: Image) -> Capture:
        if image not in self._kept:
            if procfs.live_thread(image.pid) and not procfs.is_dying(image.pid):
                raise ScanError("they were moved out of the cgroup.")
            raise ScanError("they ended without passing _exit, and their memory is gone.")
        _wait_until(lambda: len(procfs.threads(image.pid)) <= 1)
        _, lasts = self._last_registers([image])
        if lasts["memory_was_reaped"].any():
            raise ScanError("the kernel killed them for lack of memory.")
        return self._capture(image, self._kept[image][0], list(map(_roots_of, lasts)))

    def forget(self, images: list[Image]) -> None:
        self._registers.delete_many(self._last_registers(images)[0])

    def _last_registers(self, images: list[Image]) -> tuple[NDArray[Any], NDArray[Any]]:
        keys, values = self._registers.items()
        is_theirs = np.isin(keys["image"], [image.number for image in images])
        return keys[is_theirs], values[is_theirs]

    def _noted(self, image: Image, tid: int) -> list[ThreadRoots]:
        last = self._registers.get((image.number, tid))
        return [] if last is None else [_roots_of(last)]

    def _stopped(
        self, image: Image, threads: list[ptrace.StoppedThread], but: int = 0
    ) -> list[ThreadRoots]:
        roots = [
            ThreadRoots(t.sp, t.registers, t.thread_pointer, interrupted=True) for t in threads
        ]
        has_main = image.pid in (but, *(thread.tid for thread in threads))
        return roots if has_main else roots + self._noted(image, image.pid)

    def _capture(
        self, image: Image, process: int | ProcessMemory, threads: list[ThreadRoots]
    ) -> Capture:
        self._accounts.close(image)  # no thread is running to change it
        return capture_held(process, threads)


def _roots_of(last: Any) -> ThreadRoots:
    registers = last["values"].tolist()
    return ThreadRoots(
        int(last["sp"]), registers, int(last["thread_pointer"]), bool(last["was_killed"])
    )


def _wait_until(is_over: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while not is_over() and time.monotonic() < deadline:
        time.sleep(50e-6)
