"""`leaks -p`: a verdict on a process that goes on running."""

import contextlib
import json
import shutil
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.kernel

PATIENT = ("--max-pause", 30)  # the machine may be busy


@contextlib.contextmanager
def running(*command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def service(program):
    """On leaving, it must still be at work, and none of its waits may have been interrupted."""
    with running(program) as process:
        process.stdout.readline()
        yield process.pid
        process.stdin.write("\n")
        process.stdin.flush()
        rounds, interruptions = map(int, process.stdout.readline().split())
        assert rounds > 0
        assert interruptions == 0


@pytest.mark.parametrize("flavour", ["glibc", "musl", "jemalloc"])
def test_a_block_in_use_is_never_called_lost(leaks, build_with, flavour):
    with service(build_with(flavour, "leaks_service.c")) as pid:
        result = leaks("-p", pid, "-d", 0.6, *PATIENT)
    assert result["complete"]
    assert result.sizes("lost", "indirect").keys() == {1001}
    assert result.sizes("reachable").keys() >= {4001, 600}
    assert result["pause_ns"] > 0
    assert ("own pointers are roots" in result.gap_text) == (flavour == "jemalloc")


def test_intervals_and_growth_without_a_scan(bpfsee, build_with):
    with service(build_with("glibc", "leaks_service.c")) as pid:
        process = bpfsee("leaks", "-p", pid, "-d", 2.5, "-i", 1, "--no-scan")
    *earlier, last = map(json.loads, process.stdout.splitlines())
    assert earlier[0]["allocations"] < last["allocations"]
    assert last["pause_ns"] is None
    assert {site["state"] for site in last["sites"]} == {"unknown"}
    growing = [[frame["function"] for frame in site["stack"]] for site in last["growing"]]
    assert ["lose_and_hoard" in stack for stack in growing[:2]] == [True, True]


def test_a_pause_gives_up_at_its_limit(leaks):
    script = "import time\nheld = [b'x' * (400 << 20)]\nprint()\n"
    script += "while True: held.append(bytes(1000)); time.sleep(0.01)"
    with running(sys.executable, "-uc", script) as process:
        process.stdout.readline()
        result = leaks("-p", process.pid, "-d", 0.3, "--max-pause", 0.01)
        assert process.poll() is None
    assert not result["complete"]
    assert {site["state"] for site in result["sites"]} == {"unknown"}
    assert "were not scanned" in result.gap_text


def test_redis_under_load(leaks, tmp_path):
    if not shutil.which("redis-benchmark"):
        pytest.skip("redis is not installed")
    with running("redis-server", "--port", 0, "--unixsocket", "s", cwd=tmp_path) as server:
        while not (tmp_path / "s").exists():
            assert server.poll() is None
            time.sleep(0.01)
        load = ["redis-benchmark", "-s", "s", "-l", "-r", 50_000, "-n", 1000, "-c", 10]
        with running(*load, cwd=tmp_path, stdout=subprocess.DEVNULL) as client:
            result = leaks("-p", server.pid, "-d", 1.5, *PATIENT)
            assert (server.poll(), client.poll()) == (None, None)
    assert (result["complete"], result["allocators"]) == (True, ["libjemalloc.so.2"])
    assert result.sizes("reachable")
    assert not result.sizes("lost", "indirect", "unknown")
