"""The two ways onto a tracepoint. The raw one is quicker, but Linux 7 can preempt its program, and
then skips that for every other thread on the CPU. Through a perf event, it is skipped only on a CPU
where a thread was preempted while it used a map. `skipped_runs` counts both kinds of loss."""

import contextlib
import functools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from bpfsee.binaries import cache
from bpfsee.engines.probes.kernel import loading
from bpfsee.engines.probes.kernel.btf import boot_id
from bpfsee.engines.probes.kernel.links import event_settings, link_event
from bpfsee.engines.probes.kernel.syscall import Command, attributes, bpf
from bpfsee.linux import SYSCALLS, unattached_mount
from bpfsee.processes import procfs

PERF_VARIABLE = "BPFSEE_PERF_TRACEPOINTS"

_PERF_TYPE_TRACEPOINT, _DISABLED = 2, 1
_PREEMPTIONS, _PAUSE_SECONDS = 20, 200e-6
_LINGER_IN_GETPPID = bytes.fromhex(
    "7910080000000000"  # r0 = the system call's number
    f"55000300{SYSCALLS['getppid'].to_bytes(4, 'little').hex()}"  # if r0 isn't getppid, skip three
    "b7000000d0070000"  # r0 = 2000
    "1700000001000000"  # r0 -= 1
    "5500feff00000000"  # if r0 != 0, go back one
    "9500000000000000"  # exit
)


def link_raw(program: int, name: str) -> int:
    encoded = name.encode()
    return bpf(Command.RAW_TRACEPOINT_OPEN, attributes("QI4x", encoded, program))


def link_perf(program: int, name: str) -> int:
    """Of the raw_syscalls group. The program runs for every process, though the event is off."""
    settings = event_settings(_PERF_TYPE_TRACEPOINT, _number_of(name), flags=_DISABLED)
    return link_event(program, settings, (0, -1), 0)


def skipped_runs(program: int) -> int:
    with open(f"/proc/self/fdinfo/{program}") as details:
        return sum(map(int, re.findall(r"recursion_misses:\s*(\d+)", details.read())))


@functools.cache
def syscalls_need_perf() -> bool:
    """Returns whether raw tracepoints lose system calls here, and perf events can replace them."""

    def try_raw() -> bytes:
        with ThreadPoolExecutor(1) as thread:  # it is left on one CPU
            return bytes([thread.submit(_raw_is_skipped).result()])

    with contextlib.suppress(OSError):
        is_needed = os.environ.get(PERF_VARIABLE) or any(cache.cached("skips", boot_id(), try_raw))
        return bool(is_needed and _number_of("sys_exit"))
    return False


def _raw_is_skipped() -> bool:
    """Preempts a child that spends most of its time in a tracepoint's program, and returns
    whether the kernel then skipped that program for this thread."""
    with contextlib.ExitStack() as cleanup:
        program = loading.load("feature", _LINGER_IN_GETPPID, [0], loading.RAW_TRACEPOINT)
        cleanup.callback(os.close, program)
        cleanup.callback(os.close, link_raw(program, "sys_enter"))
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        parent, (has_begun, begin) = os.getpid(), os.pipe()
        cleanup.callback(os.close, has_begun)
        if not (pid := os.fork()):
            os.close(begin)
            while os.getppid() == parent:
                pass
            os._exit(0)
        cleanup.callback(os.waitpid, pid, 0)
        cleanup.callback(os.kill, pid, signal.SIGKILL)
        os.close(begin)
        os.read(has_begun, 1)
        enough = _preemptions_of(pid) + _PREEMPTIONS
        while not skipped_runs(program) and _preemptions_of(pid) < enough:
            time.sleep(_PAUSE_SECONDS)
        return bool(skipped_runs(program))


def _preemptions_of(pid: int) -> float:
    """Returns infinity once the process has ended, so that nobody waits for more."""
    count = procfs.status(pid, "nonvoluntary_ctxt_switches")
    return int(count) if count and procfs.has_memory(pid) else float("inf")


@functools.cache
def _number_of(name: str) -> int:
    """From a tracefs that is in no folder, as the machine may have none mounted."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, root := unattached_mount("tracefs"))
        with open(f"/proc/self/fd/{root}/events/raw_syscalls/{name}/id") as number:
            return int(number.read())
