"""The leak verdict on stopped children that log their own allocations."""

import collections
import contextlib
import ctypes
import errno
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from bpfsee.analysis.heap import capture
from bpfsee.analysis.heap.graph import STATES
from bpfsee.analysis.heap.memory import CopiedMemory, ScanError
from bpfsee.analysis.heap.process import LiveMemory, ProcessMemory
from bpfsee.analysis.heap.scan import classify
from bpfsee.analysis.heap.threads import ThreadRoots

PTRACE_GETREGS, PTRACE_DETACH, PTRACE_SEIZE = 12, 17, 0x4206
WAIT_ALL = 0x40000000
RSP, FS_BASE = 19, 21
HOOKED = ["malloc", "calloc", "realloc", "free"]


@pytest.fixture(params=["copied", "streamed"])
def either_way(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(capture, "MOST_COPIED_BYTES", 0)


def snapshot(process):
    return CopiedMemory.of(LiveMemory(process))


def roots_of(thread):
    ptrace = ctypes.CDLL(None).ptrace
    registers = (ctypes.c_uint64 * 27)()
    assert ptrace(PTRACE_SEIZE, thread, None, None) == 0
    os.waitpid(thread, WAIT_ALL)
    assert ptrace(PTRACE_GETREGS, thread, None, registers) == 0
    ptrace(PTRACE_DETACH, thread, None, None)
    return ThreadRoots(registers[RSP], registers[:6], registers[FS_BASE])


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def verdict(command, preload="", is_seen=None):
    """{state: Counter of sizes}. Blocks whose size fails `is_seen` are as if from before."""
    with tempfile.NamedTemporaryFile() as log:
        environment = os.environ | {"HEAP_LOG": log.name, "LD_PRELOAD": str(preload)}
        with running(command, env=environment, stdout=subprocess.DEVNULL) as child:
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            latest = {row[0]: row for row in np.fromfile(log.name, "3i8").tolist()}
            live = [r for r in latest.values() if r[1] >= 0 and (not is_seen or is_seen(r[1]))]
            addresses, sizes, _ = np.array(live, np.uint64).reshape(-1, 3).T
            threads = [roots_of(int(each)) for each in os.listdir(f"/proc/{child.pid}/task")]
            held = capture.capture_held(child.pid, threads)
            found = classify(held, addresses, sizes, whole_history=not is_seen)
            states = found.states
            assert found.doubts == []
    return {
        name: collections.Counter(sizes[states == index].tolist())
        for index, name in enumerate(STATES)
    }


def valgrinds_bytes(command):
    if not shutil.which("valgrind"):
        pytest.skip("valgrind is not installed")
    # At its usual low addresses, the loader's cycle counts can pass for pointers into the heap.
    valgrind = ["valgrind", "--aspace-minaddr=0x200000000", *command]
    text = subprocess.run(valgrind, capture_output=True, text=True).stderr
    found = re.findall(r"(?:definitely|indirectly|possibly) lost: ([\d,]+)", text)
    return [int(number.replace(",", "")) for number in found] or [0, 0, 0]


def total_bytes(found):
    return [sum(found[state].elements()) for state in STATES[:3]]


def assert_states_match_sizes(found):
    for thousands, state in enumerate(STATES, 1):
        sizes = [size for size in found[state] if 1000 < size < 4200]
        assert sizes
        if state != "reachable":
            assert [size for size in sizes if size // 1000 != thousands] == []
    assert found["lost"][1006] == 3 * 36
    assert set(found["lost"]) == {*range(1001, 1010), 1336, 1 << 20}
    assert set(found["indirect"]) == set(range(2001, 2006))
    assert set(found["possible"]) >= {3001, 3002, 3008}


@pytest.fixture(scope="module")
def logger(build):
    return build("heap_log.c", "-shared", "-fPIC")


@pytest.mark.parametrize("flags", [(), ("-no-pie", "-fno-pie")])
def test_every_state_is_valgrinds(build, logger, flags):
    program = build("heap_shapes.cpp", *flags)
    found = verdict([program], logger)
    assert_states_match_sizes(found)
    lost, indirect, possible = valgrinds_bytes([program])
    assert total_bytes(found)[:2] == [lost, indirect]
    # Valgrind also doubts the running thread's table of thread-local storage.
    assert 0 < possible - total_bytes(found)[2] < 400


def test_a_static_program(build, either_way):
    hooks = build("heap_log.c", "-c", "-DWRAPPED")
    wraps = [f"-Wl,--wrap={name}" for name in HOOKED]
    assert_states_match_sizes(verdict([build("heap_shapes.cpp", "-static", hooks, *wraps)]))


def test_heaps_for_huge_pages(build, logger, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=2")
    assert_states_match_sizes(verdict([build("heap_shapes.cpp")], logger))


def test_older_blocks_are_roots_but_freed_ones_are_not(build, logger, either_way):
    unseen = {1001, 4001, 1 << 20, 64, 200, 5000}
    found = verdict([build("heap_shapes.cpp")], logger, lambda size: size not in unseen)
    assert set(found["reachable"]) >= {2001, 2002, 4002, 2005}
    assert found["lost"][1006] == 3 * 36


@pytest.mark.parametrize("seen_one_in", [1, 2, 50])
def test_a_block_in_use_is_never_called_lost(build, logger, seen_one_in):
    is_seen = None if seen_one_in == 1 else lambda size: size % seen_one_in == 0
    found = verdict([build("heap_churn.c"), str(seen_one_in)], logger, is_seen)
    assert total_bytes(found) == [0, 0, 0]
    assert found["reachable"].total() > 5000 / seen_one_in


@pytest.mark.parametrize(
    "command", [["sort", "/etc/passwd"], ["ls", "-l", "/"], ["perl", "-e", "1"]]
)
def test_real_programs_lose_what_valgrind_says(logger, command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    found = verdict(command, logger)
    assert total_bytes(found)[:2] == pytest.approx(valgrinds_bytes(command)[:2], rel=0.05)


@contextlib.contextmanager
def python_child(script):
    command = [sys.executable, "-uc", f"import ctypes, mmap, threading, time\n{script}"]
    with running(command, stdout=subprocess.PIPE) as child:
        yield child, int(child.stdout.readline())


RESERVATION = """
area = mmap.mmap(-1, 32 << 30, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
area.madvise(mmap.MADV_NOHUGEPAGE)
for page in range(0, 4000, 2):
    area[page << 12] = 7
print(ctypes.addressof(ctypes.c_char.from_buffer(area)))
time.sleep(60)
"""


@pytest.mark.parametrize("has_ioctls", [True, False])
def test_untouched_pages_are_neither_copied_nor_faulted_in(monkeypatch, has_ioctls):
    def refuse(*_):
        raise OSError(errno.ENOTTY, "an old kernel")

    if not has_ioctls:
        monkeypatch.setattr(fcntl, "ioctl", refuse)
    with python_child(RESERVATION) as (child, address), ProcessMemory(child.pid) as memory:
        images = [snapshot(memory) for _ in range(2)]
    for image in images:
        first, stop = image.index_of(np.array([address, address + (32 << 30)]))
        assert stop - first == 2000 * 512
        assert [image.word(address + (page << 12)) for page in (0, 1, 3998)] == [7, 0, 7]


def test_after_the_main_thread_has_exited():
    script = """
import os
value = ctypes.c_long(42)
def outlive():
    while ") Z" not in open(f"/proc/{os.getpid()}/stat").read():
        time.sleep(0.01)
    print(ctypes.addressof(value))
    time.sleep(60)
threading.Thread(target=outlive).start()
ctypes.CDLL(None).syscall(60, 0)
"""
    with python_child(script) as (child, address), ProcessMemory(child.pid) as memory:
        assert snapshot(memory).word(address) == 42


def test_memory_that_is_gone():
    with running(["sleep", "60"]) as child:
        memory = ProcessMemory(child.pid)
    with pytest.raises(ScanError, match="gone"):
        snapshot(memory)
    with pytest.raises(ScanError, match=str(child.pid)):
        ProcessMemory(child.pid)


def test_corners_of_cpp_and_glibc(build, logger):
    found = verdict([build("heap_corners.cpp")], logger)
    assert found["lost"] == {1001: 1, 118: 9}
    assert (found["reachable"][8], found["possible"][16], found["possible"][64]) == (1, 1, 1)
