"""One file of bpf/ in the kernel: its maps, its functions and their attachments."""

import collections
import contextlib
import ctypes
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numpy.lib.format import descr_to_dtype

from bpfsee.engines.probes.kernel import loading, tracepoints
from bpfsee.engines.probes.kernel.bcc import load_bcc
from bpfsee.engines.probes.kernel.compiler import compile_source
from bpfsee.engines.probes.kernel.links import link_cpu_clock, link_task_clock
from bpfsee.engines.probes.kernel.maps import Map
from bpfsee.engines.probes.kernel.syscall import Command, attributes, bpf
from bpfsee.errors import BpfseeError


class Program:
    def __init__(self, source: str, defines: Mapping[str, int]) -> None:
        self._compiled = compile_source(source, defines)
        self._maps: dict[str, Map] = {}
        self._functions: dict[tuple[str, int], int] = {}
        self._tracepoints: list[list[int]] = []  # the copies of each one's function
        self._attachments: list[int] = []
        self._ring: int | None = None
        self._receivers: dict[str, Callable[[bytes], None]] = {}
        self._records: collections.deque[tuple[str, bytes]] = collections.deque()
        self._callbacks: list[Any] = []  # ctypes frees those that nothing refers to
        with contextlib.ExitStack() as cleanup:
            for name, kind, *layouts, capacity, flags, _ in self._compiled.maps:
                key, value = map(descr_to_dtype, layouts)
                fd = loading.create_map(name, kind, key.itemsize, value.itemsize, capacity, flags)
                cleanup.callback(os.close, fd)
                self._maps[name] = Map(fd, key, value, capacity)
            cleanup.callback(self._detach)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Map:
        return self._maps[name]

    def function(self, name: str, kind: int, attach_type: int = 0, flags: int = 0) -> int:
        """Loads a function if need be, and returns its descriptor."""
        if (name, attach_type) not in self._functions:
            self._functions[name, attach_type] = self._load(name, kind, attach_type, flags)
        return self._functions[name, attach_type]

    def run_once(self, name: str) -> None:
        fd = self.function(name, loading.RAW_TRACEPOINT)
        bpf(Command.PROG_TEST_RUN, attributes("I76x", fd))

    def visit_tasks(self, name: str, flags: int = 0) -> bytes:
        """Runs a function on every thread of our PID namespace, and gives what it wrote."""
        fd = self.function(name, loading.TRACING, loading.TASK_ITERATOR, flags)
        link = bpf(Command.LINK_CREATE, attributes("IIII", fd, 0, loading.TASK_ITERATOR, 0))
        try:
            with open(bpf(Command.ITER_CREATE, attributes("II", link, 0)), "rb", 0) as output:
                # None means that the kernel has paused, after a million threads.
                parts = iter(lambda: output.read(1 << 16), b"")
                return b"".join(filter(None, parts))
        finally:
            os.close(link)

    def skipped_runs(self) -> int:
        """Returns how many events were missed at most, because the kernel skipped every copy.

        It skips a tracepoint's function on a CPU on which that function is preempted.
        """
        return sum(min(map(tracepoints.skipped_runs, copies)) for copies in self._tracepoints)

    def attach_tracepoint(self, tracepoint: str, name: str, copies: int = 1) -> None:
        """Each copy runs in turn, so that one can stand in for another that is skipped."""
        self._tracepoints.append([self._load(name, loading.RAW_TRACEPOINT) for _ in range(copies)])
        for fd in self._tracepoints[-1]:
            self._attachments.append(tracepoints.link_raw(fd, tracepoint))

    def attach_stand_ins(self, tracepoint: str, names: Iterable[str]) -> None:
        """Attaches functions that stand in for each other, without counting their skipped runs."""
        for name in names:
            fd = self.function(name, loading.RAW_TRACEPOINT)
            self._attachments.append(tracepoints.link_raw(fd, tracepoint))

    def attach_syscalls(self, tracepoint: str, name: str) -> None:
        """Attaches to sys_enter or sys_exit, in whichever way loses no event on this kernel."""
        if tracepoints.syscalls_need_perf():
            self._tracepoints.append([fd := self.function(name, loading.TRACEPOINT)])
            self._attachments.append(tracepoints.link_perf(fd, tracepoint))
        else:
            self.attach_tracepoint(tracepoint, name)

    def attach_cpu_clock(self, name: str, period_ns: int) -> None:
        fd = self.function(name, loading.PERF_EVENT)
        for cpu in load_bcc().utils.get_online_cpus():
            try:
                self._attachments.append(link_cpu_clock(fd, cpu, period_ns))
            except OSError as error:
                raise BpfseeError(f"can't sample CPU {cpu}: {error.strerror}.") from None

    def attach_task_clock(self, name: str, pid: int, period_ns: int) -> None:
        fd = self.function(name, loading.PERF_EVENT)
        try:
            self._attachments.append(link_task_clock(fd, pid, period_ns))
        except OSError as error:
            raise BpfseeError(f"can't sample process {pid}: {error.strerror}.") from None

    def read_ring(self, name: str, receive: Callable[[bytes], None]) -> None:
        """Has `consume()` pass on each record. The map's descriptor is readable when any waits."""

        def copy(_: Any, address: int, size: int) -> int:
            self._records.append((name, ctypes.string_at(address, size)))
            return 0

        if name not in self._receivers:
            bcc = load_bcc()
            callback = bcc.libbcc._RINGBUF_CB_TYPE(copy)
            self._callbacks.append(callback)
            if self._ring:
                has_failed = bcc.lib.bpf_add_ringbuf(self._ring, self[name].fd, callback, None)
            else:
                self._ring = bcc.lib.bpf_new_ringbuf(self[name].fd, callback, None)
                has_failed = not self._ring
                self._cleanup.callback(bcc.lib.bpf_free_ringbuf, self._ring)
            if has_failed:
                raise BpfseeError(f"can't read {name}: {os.strerror(ctypes.get_errno())}.")
        self._receivers[name] = receive

    def consume(self) -> None:
        load_bcc().lib.bpf_consume_ringbuf(self._ring)
        while self._records:  # not in the callback, as ctypes would swallow an error
            name, record = self._records.popleft()
            self._receivers[name](record)

    def _detach(self) -> None:
        while self._attachments:
            os.close(self._attachments.pop())

    def close(self) -> None:
        self._cleanup.close()

    def _load(self, name: str, kind: int, attach_type: int = 0, flags: int = 0) -> int:
        fds = {each.fd: self._maps[each.name].fd for each in self._compiled.maps}
        code, starts = loading.assemble(self._compiled, name, fds)
        fd = loading.load(name, code, starts, kind, attach_type, flags)
        self._cleanup.callback(os.close, fd)
        return fd
