"""Takes the inventory of a running process, or of a core file."""

import contextlib
import os
import time

from bpfsee import arch
from bpfsee.analysis.heap.capture import (
    Capture,
    View,
    capture_running,
    capture_unpaused,
    scan_errors,
)
from bpfsee.analysis.heap.core import CoreMemory
from bpfsee.analysis.inventory import residence
from bpfsee.analysis.inventory.inventory import Inventory
from bpfsee.analysis.inventory.options import HeapOptions
from bpfsee.binaries.files import open_regular
from bpfsee.binaries.modules import Modules
from bpfsee.errors import BpfseeError
from bpfsee.processes import procfs
from bpfsee.processes.privileges import as_caller
from bpfsee.processes.running import check_own_procfs, process_of
from bpfsee.results.gaps import Gaps
from bpfsee.results.heap import HeapResult

_COMPRESSED = {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"\xfd7zX": "xz",
    b"\x1f\x8b\x08": "gzip",
}


@scan_errors()
def of_process(number: int, options: HeapOptions) -> HeapResult:
    arch.require_support()
    check_own_procfs()
    began_ns, pid = time.monotonic_ns(), process_of(number)
    exe, modules = procfs.executable(pid), Modules(Gaps())
    code = modules.mapped_by(procfs.live_thread(pid) or pid)
    code.sort(key=lambda each: each.module.elf.path != exe)
    inventory = Inventory(options, code, {tid: procfs.comm(tid) for tid in procfs.threads(pid)})
    with contextlib.ExitStack() as cleanup:
        captures: list[Capture] = []

        def opened(capture: Capture) -> Capture:
            captures.append(cleanup.enter_context(contextlib.closing(capture)))
            return capture

        result = inventory.take(
            opened(capture_running(pid, options.max_pause)),
            lambda: residence.of_process(pid),
            lambda: opened(capture_unpaused(pid, options.max_pause)),
        )
    _note_nameless(inventory.gaps, modules.unreadable)
    pauses_ns = [pause for capture in captures for pause in capture.pauses_ns]
    result.pause_ns, result.overhead_ns = max(pauses_ns, default=0), sum(pauses_ns)
    return _finished(result, inventory, f"pid {pid}", exe, began_ns)


@scan_errors()
def of_core(path: str, options: HeapOptions) -> HeapResult:
    arch.require_support()
    began_ns = time.monotonic_ns()
    with contextlib.ExitStack() as cleanup:
        with as_caller():
            fd = _open_core(path)
            cleanup.callback(os.close, fd)
            memory = CoreMemory(fd, path)
        core = memory.core
        code = Modules(Gaps()).mapped_in(memory.mappings)
        code.sort(key=lambda each: each.module.elf.path != memory.exe)
        is_whole = bool(core.threads) and not core.missing_bytes
        inventory = Inventory(options, code, {}, is_whole)
        if not is_whole:
            lack = f"its last {core.missing_bytes:,} bytes" if core.missing_bytes else "its threads"
            inventory.gaps.add(
                f"the core file is cut off or damaged, and lacks {lack}",
                "Blocks may be missing, and those that nothing points to are unknown, not lost."
                " Check `ulimit -c`, and the room on the disk.",
            )
        threads = memory.threads()
        is_busy = any(
            thread.may_be_in_malloc() and thread.is_in_c_library(memory) for thread in threads
        )
        capture = Capture(View(memory, threads, may_be_in_malloc=is_busy))
        result = inventory.take(capture, lambda: residence.of_core(memory))
    _note_nameless(inventory.gaps, memory.lacking_files)
    inventory.gaps.add(
        "a core file doesn't say what was resident",
        "The pages in it that aren't all zeros stand in, so the figures for regions are low.",
        incomplete=False,
    )
    return _finished(result, inventory, f"core {path}", memory.exe, began_ns)


def _open_core(path: str) -> int:
    try:
        fd = open_regular(path)
    except OSError as error:
        advice = f" For a running process, give -p {path}." if path.isdecimal() else ""
        raise BpfseeError(f"can't read the core file {path}: {error.strerror}.{advice}") from None
    for magic, tool in _COMPRESSED.items():
        if os.pread(fd, len(magic), 0) == magic:
            os.close(fd)
            raise BpfseeError(
                f"{path} is compressed. `{tool} -d` or `coredumpctl dump` unpacks it."
            )
    return fd


def _note_nameless(gaps: Gaps, paths: set[str]) -> None:
    for path in sorted(paths):
        gaps.add(
            "files of the process are missing here, or are other versions",
            "Their variables and classes have no names.",
            name=path,
            incomplete=False,
        )


def _finished(
    result: HeapResult, inventory: Inventory, target: str, exe: str, began_ns: int
) -> HeapResult:
    inventory.gaps.add_to(result)
    result.target, result.exe, result.wall_ns = target, exe, time.monotonic_ns() - began_ns
    return result
