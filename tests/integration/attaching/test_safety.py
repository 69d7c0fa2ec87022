"""Whatever becomes of bpfsee, and whoever else is watching, the target runs on."""

import os
import random
import shutil
import signal
import subprocess
import time

import pytest
from integration.attaching.rig import (
    PROBING_TOOLS,
    WAITS,
    altered_code,
    eventually,
    late_pids,
    status,
    units,
)

pytestmark = pytest.mark.kernel


def assert_unharmed(puppet, *children):
    for pid in (puppet.pid, *children):
        eventually(lambda pid=pid: not altered_code(pid))
        for tid in os.listdir(f"/proc/{pid}/task"):
            eventually(lambda tid=tid: status(tid, "TracerPid") == "0")
            assert status(tid, "State")[0] in "RSD"
    assert puppet("work", 1) == 1


def stop(tracer):
    tracer.process.send_signal(signal.SIGSTOP)
    eventually(lambda: status(tracer.pid, "State").startswith("T"))


@pytest.mark.parametrize("tool", PROBING_TOOLS)
def test_sigkill_while_starting_tracing_and_ending(tool, puppet, trace):
    """Moments are found by what bpfsee has done so far, as times would depend on the machine."""
    chance = random.Random(5)
    puppet("spin")

    def await_links(tracer, count):
        while tracer.links() < count:
            assert tracer.process.poll() is None

    def await_ending(tracer, _):
        tracer.await_probes()
        puppet("work", 20_000)
        follower = status(puppet.pid, "TracerPid")
        tracer.process.send_signal(signal.SIGINT)
        while tool == "leaks" and tracer.process.poll() is None:
            if status(puppet.pid, "TracerPid") != follower:  # The scan is beginning.
                return

    for await_moment, detail in (*((await_links, n) for n in (1, 4, 5)), *[(await_ending, 0)] * 2):
        tracer = trace(tool, "-p", puppet.pid, wait=False)
        await_moment(tracer, detail)
        children = [puppet("sleeper")] if await_moment is await_links else []
        time.sleep(chance.random() / 1000)
        tracer.process.kill()
        tracer.process.wait()
        assert_unharmed(puppet, *children)
    puppet("rest")
    assert puppet.end() == 0


@pytest.mark.core
@pytest.mark.parametrize("waits", [{}, WAITS], ids=["by default", "with waits"])
def test_a_stopped_bpfsee_does_not_stall_its_target(puppet, trace, plugin, tmp_path, waits):
    tracer = trace("calls", "-p", puppet.pid, "--max-overhead", 0, plain=True, **waits)
    stop(tracer)
    for number in range(50):
        puppet("dlopen", 1, shutil.copy(plugin, tmp_path / f"{number}.so"))
    puppet("work", 5)
    child = puppet("sleeper")
    assert altered_code(child)
    tracer.process.send_signal(signal.SIGCONT)
    result = tracer.fresh()
    assert units(result) == 5 and late_pids(result) and not result["complete"]
    stop(tracer)
    tracer.process.kill()
    assert_unharmed(puppet, child)


@pytest.mark.parametrize("tool", PROBING_TOOLS)
def test_strace_came_first(tool, puppet, trace, cleanup, tmp_path):
    log = tmp_path / "strace"
    strace = cleanup.enter_context(subprocess.Popen(["strace", "-qo", log, f"-p{puppet.pid}"]))
    cleanup.callback(strace.terminate)
    eventually(lambda: status(puppet.pid, "TracerPid") != "0")
    tracer = trace(tool, "-p", puppet.pid)
    puppet("work", 9)
    assert units(tracer.last()) == 9
    assert puppet.end() == strace.wait() == 0
    assert log.read_text().count("getppid()") == 9
    assert "probe" not in log.read_text() and "syscall_" not in log.read_text()


@pytest.mark.parametrize("tool", [["calls"], ["leaks", "--no-scan"]], ids=PROBING_TOOLS)
def test_gdb_comes_later(tool, puppet, trace, cleanup, plugin):
    tracer = trace(*tool, "-p", puppet.pid)
    script = ["break plugin_work", "continue", "backtrace", "finish", "detach"]
    command = ["gdb", "-nx", "-batch", "-iex=set breakpoint pending on", f"-p={puppet.pid}"]
    command += ["-iex=set debuginfod enabled off", "-iex=set debug-file-directory"]
    gdb = subprocess.Popen(command + [f"-ex={line}" for line in script], stdout=subprocess.PIPE)
    cleanup.enter_context(gdb)
    cleanup.callback(gdb.kill)
    eventually(lambda: status(puppet.pid, "TracerPid") != "0")
    puppet("work", 9)
    puppet("dlopen", 2, plugin)
    assert b" in serve " in gdb.communicate()[0]
    result = tracer.last()
    assert units(result) == 9 and units(result, plugin=True) <= 2
    assert_unharmed(puppet)


def test_a_launch_while_the_last_runs_perf_events_are_closing(result_of):
    """Those keep new probes out meanwhile."""
    options = ["-e", "str[lc]*,malloc,free", "--", "sh", "-c", "ls / | wc -l"]
    environment = {**os.environ, "BPFSEE_PER_PROBE": "1"}
    first, second = (result_of("calls", *options, env=environment)[0] for _ in range(2))
    assert first["complete"] and second["complete"]
    counts = [{r["names"][0]: r["calls"] for r in each["functions"]} for each in (first, second)]
    assert counts[0] == counts[1] and counts[0]["malloc"] > 0
