"""-p: everything that a process does after bpfsee has attached."""

import os
import shutil
import signal
import subprocess

import pytest
from integration.attaching.rig import (
    PROBING_TOOLS,
    TOOLS,
    WAITS,
    altered_code,
    eventually,
    gap,
    late_pids,
    status,
    units,
)

from bpfsee.binaries.modules import Modules
from bpfsee.engines.probes.following.inherited import remove_breakpoints
from bpfsee.results.gaps import Gaps

pytestmark = pytest.mark.kernel


@pytest.mark.core
@pytest.mark.parametrize("tool", TOOLS)
def test_threads_dlopen_and_exec_are_exact_on_request(tool, start, trace, program, plugin):
    puppet, bystander = start(), start()
    puppet("hire")
    puppet("work", 7)
    tracer = trace(tool, "-p", puppet.pid, **WAITS)
    puppet("hire")
    puppet("share", 100)
    puppet("dlopen", 30, plugin)
    bystander("work", 5)
    result = tracer.fresh()
    assert (units(result), units(result, plugin=True)) == (200, 30)
    assert not altered_code(bystander.pid)

    puppet("exec", 0, program)
    puppet("work", 11)
    assert puppet.end() == 0
    result = tracer.last(stop=None)
    assert units(result, puppet.pid) == (11 if tool == "leaks" else 211)  # exec drops a heap
    assert result["complete"], result["gaps"]


@pytest.mark.core
def test_a_service_waits_for_nothing_by_default(puppet, trace, plugin):
    """The plugin's function gets its probe late, so its count is a lower bound."""
    tracer = trace("calls", "-p", puppet.pid, "--max-overhead", 0, plain=True)
    puppet("work", 5)
    assert status(puppet.pid, "TracerPid") == "0" and tracer.fresh()["complete"]
    puppet("dlopen", 30, plugin)
    eventually(lambda: puppet("dlopen", 1, plugin) and units(tracer.fresh(), plugin=True))
    result = tracer.last()
    assert units(result) == 5 and late_pids(result) and gap(result, "before their probes")


def test_breakpoints_are_taken_out_of_a_new_child(puppet, trace):
    """No link counts its hits. bpfsee is stopped, so that it gives the child no links meanwhile."""
    tracer = trace("calls", "-p", puppet.pid, "-e", "getppid")
    tracer.process.send_signal(signal.SIGSTOP)
    eventually(lambda: status(tracer.pid, "State").startswith("T"))
    child = puppet("sleeper")
    libc = next(each for each in Modules(Gaps()).mapped_by(child) if each.module.has_c_library)
    with open(f"/proc/{child}/mem", "rb", buffering=0) as memory:
        running = os.pread(memory.fileno(), libc.end - libc.start, libc.start)
    pairs = zip(running, libc.module.elf.read(libc.vaddr, len(running)), strict=False)
    probed = frozenset(libc.vaddr + at for at, (now, was) in enumerate(pairs) if now != was)
    assert probed
    remove_breakpoints(child, [(libc, probed)])
    assert libc.module.elf.path in set(altered_code(puppet.pid)) - set(altered_code(child))
    tracer.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("tool", [pytest.param("calls", marks=pytest.mark.core), *TOOLS[1:]])
def test_probes_follow_forks_and_the_loss_of_the_main_thread(tool, puppet, trace, program):
    tracer = trace(tool, "-p", puppet.pid)
    puppet("work", 5)
    child = puppet("fork")
    tracer.assert_counts_once(puppet, child)
    assert puppet("exit") == 0
    result = tracer.fresh()
    assert units(result, puppet.pid) == 5
    assert result["complete"] == (tool == "syscalls")
    if tool == "calls":
        assert late_pids(result) == {child}
        assert gap(result, "before their probes")["count"] == 1

    puppet("thread-exec", 0, program)
    tracer.assert_counts_once(puppet)
    for _ in range(1 if tool == "leaks" else 2):  # its many perf events are slow to close
        puppet("retire")
        tracer.assert_counts_once(puppet)
    result = tracer.last(signal.SIGTERM)
    if tool == "calls":
        assert late_pids(result) == {child, puppet.pid}
    assert result["complete"] == (tool == "syscalls")
    assert puppet.end() == 0


@pytest.mark.parametrize("tool", TOOLS)
def test_main_thread_gone_before_attaching(tool, puppet, trace, plugin):
    puppet("retire")
    eventually(lambda: status(puppet.pid, "State").startswith("Z"))
    (thread,) = set(os.listdir(f"/proc/{puppet.pid}/task")) - {str(puppet.pid)}
    tracer = trace(tool, "-p", thread, **WAITS)
    puppet("work", 40)
    puppet("dlopen", 3, plugin)
    result = tracer.last()
    assert (units(result, puppet.pid), units(result, plugin=True)) == (40, 3)
    assert result["complete"], result["gaps"]
    assert result["target"] == f"pid {thread}"


def test_exec_of_a_program_with_another_libc(puppet, trace, build):
    tracer = trace("calls", "-p", puppet.pid)
    for flags in ((), ("-static",)):
        puppet("exec", 0, build("puppet.c", "-fno-builtin", *flags, compiler="musl-gcc"))
        tracer.assert_counts_once(puppet)
    assert late_pids(tracer.last()) == {puppet.pid}


def test_setuid_exec_ends_perf_events(puppet, trace, program):
    setuid = shutil.copy(program, program.with_name("setuid"))
    os.chown(setuid, 65534, -1)
    os.chmod(setuid, 0o4700)
    tracer = trace("calls", "-p", puppet.pid, BPFSEE_PER_PROBE="1")
    puppet("exec", 0, setuid)
    tracer.assert_counts_once(puppet)


def test_a_program_that_is_overwritten_in_place(puppet, trace, build, program, tmp_path):
    tracer = trace("calls", "-p", puppet.pid)
    for level in ("-O0", "-O2"):
        static = build("puppet.c", "-fno-builtin", "-static", level, compiler="musl-gcc")
        shutil.copy(static, tmp_path / "static")
        tracer.fresh(), tracer.fresh()
        puppet("exec", 0, tmp_path / "static")
        tracer.assert_counts_once(puppet)
        puppet("exec", 0, program)


def test_present_children_are_named_or_taken_in(puppet, trace):
    child = puppet("fork")
    alone, family = trace("calls", "-p", puppet.pid), trace("calls", "-p", puppet.pid, "--children")
    puppet("work", 9)
    puppet("exit")
    puppet("work", 4)
    alone, family = alone.last(), family.last()
    assert (units(alone, child), units(alone, puppet.pid)) == (0, 4)
    assert f"puppet ({child})" in gap(alone, "already running")["cause"]
    assert (units(family, child), units(family, puppet.pid)) == (9, 4)
    assert family["complete"] and not gap(family, "already running")


def test_runs_do_not_disturb_each_other(start, trace, plugin):
    first, second = start(), start()
    second("dlopen", 0, plugin)
    tracers = [trace(tool, "-p", f"{first.pid},{second.pid}") for tool in PROBING_TOOLS * 2]
    first("work", 20)
    second("dlopen", 6, plugin)
    early = [tracer.last() for tracer in tracers[:2]]
    second("work", 30)
    late = [tracer.last() for tracer in tracers[2:]]
    assert [units(result) for result in early + late] == [20, 20, 50, 50]
    assert [units(result, plugin=True) for result in early + late] == [6] * 4
    assert all(result["complete"] for result in early + late)


def test_pids_that_cannot_be_traced(bpfsee, cleanup):
    zombie = cleanup.enter_context(subprocess.Popen(["true"]))
    eventually(lambda: status(zombie.pid, "State").startswith("Z"))
    for pid, code, words in (
        (2**22 + 1, 125, "no process 4194305"),
        (zombie.pid, 125, "has exited"),
        ("redis", 2, "is not a PID"),
        ("0", 2, "is not a PID"),
        ("", 2, "is not a PID"),
    ):
        process = bpfsee("calls", "-p", pid)
        assert (process.returncode, process.stdout) == (code, "")
        assert words in process.stderr
