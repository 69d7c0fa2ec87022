"""The ptrace engine needs no privileges, and a command runs under it as it does alone."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import wait_until

from bpfsee.native.build import SYSCALLS_SUPERVISOR
from bpfsee.native.paths import built_path
from bpfsee.processes import procfs

USER = 54321
AS_USER = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
SYSCALLS = [sys.executable, "-m", "bpfsee", "syscalls"]

both_ways = pytest.mark.parametrize("how", [(), ("-e", "write")], ids=["all", "filtered"])
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")


@pytest.fixture(scope="module")
def program(build):
    return build("supervised", "-w")


@pytest.fixture
def traced(result_of):
    def run(*args):
        result, process = result_of("syscalls", "--engine", "ptrace", *args)
        return result, process

    return run


@pytest.fixture
def unprivileged(public_dir):
    built_path(SYSCALLS_SUPERVISOR)
    home = public_dir / "ptrace-user"
    home.mkdir(exist_ok=True)
    os.chown(home, USER, USER)

    def run(*args):
        command = [*AS_USER, *SYSCALLS, "-o", home / "result.json", *args]
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(home)}
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return json.loads((home / "result.json").read_text()), process.stdout

    return run


@contextlib.contextmanager
def echoing(program, *how):
    """Gives bpfsee's process, the command's PID, and a check that the command still works."""
    command = [*SYSCALLS, "--engine", "ptrace", "-o", os.devnull, *how, "--", program, "echo"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=os.setpgrp, **pipes) as tracer:

        def echoes():
            print("hello", file=tracer.stdin, flush=True)
            return tracer.stdout.readline() == "hello\n"

        try:
            yield tracer, int(tracer.stdout.readline()), echoes
        finally:
            tracer.kill()


@needs_root
def test_a_user_gets_everything_without_sudo(unprivileged, build):
    cases = build("syscall_cases", "-w")
    result, _ = unprivileged("--stacks", "--by", "fd,path", "--", cases, "mix")
    assert result["engine"] == "ptrace" and result["stop_ns"] > 0 and result["complete"]
    [missing] = [row for row in result["paths"] if row["path"] == "/no/such/file"]
    assert missing["errors"] == {"ENOENT": 5}
    assert sum(row["name"].startswith("unix:[") for row in result["descriptors"]) == 2
    [sent] = [row for row in result["syscalls"] if row["name"] == "sendto"]
    assert [frame["function"] for frame in sent["callers"][0]["stack"]][-2:] == ["mix", "main"]


@needs_root
@both_ways
def test_a_setuid_program_keeps_its_rights(unprivileged, program, how):
    raised = shutil.copy(program, program.with_name("raised"))
    os.chown(raised, USER + 1, USER + 1)
    os.chmod(raised, 0o4755)
    result, output = unprivileged(*how, "--", raised, "user")
    assert output == f"{USER + 1}\n"
    assert not result["complete"] and "raises its rights" in result["gaps"][0]["cause"]


@both_ways
def test_the_command_outlives_a_stopped_and_killed_bpfsee(program, how):
    with echoing(program, *how) as (tracer, pid, echoes):
        supervisor = int(procfs.status(pid, "TracerPid"))
        tracer.send_signal(signal.SIGSTOP)
        assert echoes()
        tracer.kill()
        tracer.wait()
        if not how:
            wait_until(lambda: procfs.status(pid, "TracerPid") == "0")
        assert echoes()
    wait_until(lambda: not procfs.has_memory(supervisor))


def test_job_control_reaches_the_command(program):
    with echoing(program) as (tracer, _, echoes):
        os.killpg(tracer.pid, signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(tracer.pid, os.WUNTRACED)[1])
        os.killpg(tracer.pid, signal.SIGCONT)
        assert echoes()
        os.killpg(tracer.pid, signal.SIGINT)
        assert tracer.wait() == -signal.SIGINT


def test_a_stopped_command_stays_stopped(program):
    with echoing(program) as (tracer, pid, echoes):
        os.kill(pid, signal.SIGSTOP)
        print("later", file=tracer.stdin, flush=True)
        assert not select.select([tracer.stdout], [], [], 0.2)[0]
        os.kill(pid, signal.SIGCONT)
        assert tracer.stdout.readline() == "later\n"
        assert echoes()


@pytest.mark.parametrize("how", [(), ("-e", "getuid")], ids=["all", "filtered"])
def test_ignored_signals_interrupt_nothing(traced, build, how):
    undisturbed = build("undisturbed", "-w")
    result, process = traced(*how, "--", undisturbed)
    assert process.stdout == subprocess.run([undisturbed], capture_output=True, text=True).stdout
    waits = [row for row in result["syscalls"] if row["name"] == "epoll_wait"]
    assert all((row["calls"], row["errors"]) == (2, {"EINTR": 1}) for row in waits)


@pytest.mark.parametrize("how", [(), ("-e", "getuid")], ids=["all", "filtered"])
def test_an_ignored_signal_after_a_handler_restarts_nothing(traced, build, how):
    assert traced(*how, "--", build("two_signals", "-w"))[1].stdout == "1 1\n"


def test_busy_threads_starve_no_other(traced, program):
    result, _ = traced("--", program, "crowd")
    calls = {row["name"]: row["calls"] for row in result["syscalls"]}
    assert calls["getuid"] == 200


def test_calls_that_are_not_chosen_never_stop(traced, program):
    stops = [
        int(traced("-e", name, "--", program, "stops")[1].stdout) for name in ("write", "getppid")
    ]
    assert stops[0] < 100 < stops[1]


@both_ways
def test_tracers_and_sanitizers_work_as_targets(traced, build, how):
    result, process = traced(
        *how, "--", "strace", "-e", "geteuid", build("supervised", "-w"), "user"
    )
    assert "geteuid()" in process.stderr and process.returncode == 0
    assert not result["complete"] and "let go" in result["gaps"][0]["cause"]
    _, process = traced(*how, "--", build("api_leak", "-fsanitize=leak", "-O0"))
    assert "detected memory leaks" in process.stderr


def test_a_trace_that_ends_early_leaves_the_command_running(traced):
    result, process = traced("-d", "0.1", "--", "sh", "-c", "sleep 0.5; echo done")
    assert process.stdout == "done\n" and result["exit"] is None
    assert "wait4" in [call["syscall"] for call in result["blocked"]]


def test_max_overhead_ends_the_trace(traced):
    copy = ("dd", "if=/dev/zero", "of=/dev/null", "bs=1", "count=1000000")
    result, process = traced("--max-overhead", 1, "--", *copy)
    assert "ended early" in result["gaps"][0]["cause"] and "1000000+0 records out" in process.stderr


def test_descendants_are_waited_for_only_on_request(traced):
    command = ("--", "sh", "-c", "(sleep 0.5; exec sync /dev/null) >/dev/null 2>&1 &")
    assert "outlived" in traced(*command)[0]["gaps"][0]["cause"]
    result, _ = traced("--wait-all", *command)
    assert result["complete"] and "fsync" in [row["name"] for row in result["syscalls"]]
