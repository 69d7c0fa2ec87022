"""Signals and job control reach the program once, with and without sudo in between."""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import wait_until


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def finish(echo):
    """Gives the number of signals that came. bpfsee passes the higher real-time signal on last,
    and the program reads it last, so any second copy has been counted by then."""
    os.kill(echo.pid, signal.SIGRTMIN + 1)
    return echo.wait(20)


@pytest.fixture(params=["direct", "through sudo"])
def route(request, launcher):
    """What makes the user, and the command line up to the program."""
    if request.param == "direct":
        return [], [*launcher, "--"]
    return request.getfixturevalue("as_user")(), [*launcher, "--root", "--"]


@pytest.fixture
def echo(route, build):
    command = [*route[0], "env", "--default-signal", *route[1], build("signal_echo")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, cwd="/", **pipes) as process:
        process.program = int(process.stdout.readline().split()[1].rstrip("."))
        yield process


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(echo, send):
    numbers = [signal.SIGINT, signal.SIGRTMIN, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT]
    for count, number in enumerate(numbers, 1):
        send(echo.pid, number)
        assert echo.stdout.readline() == f"signal {number:d} is number {count}.\n"
    assert finish(echo) == len(numbers)
    assert "interrupted=True" in echo.stderr.read()


def test_burst_for_the_group_is_not_repeated(echo):
    for _ in range(100):  # real-time signals queue, so every copy shows
        os.killpg(echo.pid, signal.SIGRTMIN)
        time.sleep(0.0003)  # spreads the burst over bpfsee's handling of it
    assert finish(echo) == 100


def test_program_outlives_a_killed_bpfsee(echo):
    echo.kill()
    echo.wait()
    echo.stdin.write("still here\n")
    echo.stdin.close()
    assert echo.stdout.read() == "read still here\n"


def test_stopping_the_program_alone_leaves_bpfsee_running(echo):
    os.kill(echo.program, signal.SIGSTOP)
    wait_until(lambda: state_of(echo.program) == "T")
    os.kill(echo.program, signal.SIGCONT)
    echo.stdin.close()
    assert echo.wait(20) == 0


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL, signal.SIGINT, signal.SIGPIPE])
def test_bpfsee_reports_and_dies_of_the_same_signal(route, number):
    script = f"ulimit -c 0; kill -{number:d} $$"
    command = [*route[0], "env", "--default-signal", *route[1], "sh", "-c", script]
    ran = subprocess.run(command, capture_output=True, text=True, cwd="/", timeout=60)
    assert ran.returncode == -number
    assert f"signal={number:d}" in ran.stderr


def test_signal_for_the_parent_goes_to_the_caller(launcher):
    received = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    command = [*launcher, "--", "sh", "-c", "kill -USR1 $PPID; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        wait_until(lambda: received)
    signal.signal(signal.SIGUSR1, before)
    assert (received, process.returncode) == ([signal.SIGUSR1], 0)


def test_job_control_at_a_terminal(route, terminal, build):
    shell = terminal(route[0])
    shell.type(shlex.join([*route[1], str(build("signal_echo"))]) + "\n")
    program = shell.expect(r"ready (\d+)\.")[1]
    shell.type("\x03")
    shell.expect("signal 2 is number 1")
    for round_ in range(2):
        shell.type("\x1a")
        shell.expect(r"Stopped[\s\S]*prompt> ")
        shell.type("fg\n")
        shell.expect("signal_echo")
        wait_until(lambda: state_of(program) != "T")
        shell.type(f"line {round_}\n")
        shell.expect(f"read line {round_}")
    shell.type("\x1c")
    shell.expect("signal 3 is number 2")
    shell.type("\x04")
    shell.expect(r"report: Exit\(code=2[\s\S]*prompt> ")
    shell.type("echo status $?\n")
    shell.expect("status 2")


@pytest.mark.parametrize("program", [[], ["timeout", "30"]])  # timeout makes a group of its own
def test_ctrl_c_ends_the_program_and_then_the_shell_loop(route, terminal, program):
    shell = terminal(route[0])
    command = shlex.join([*route[1], *program, "sh", "-c", "echo ready $$.; exec sleep 30"])
    shell.type(f"for n in 1 2; do {command}; done\n")
    shell.expect(r"ready \d+\.")
    shell.type("\x03")
    shell.expect(r"report: Exit\(code=None, signal=2\)[\s\S]*prompt> ")


@pytest.mark.parametrize("line", ["echo | {} head -1 /dev/tty", "{} head -1 | cat"])
def test_program_in_a_pipeline_can_read_the_terminal(route, terminal, line):
    shell = terminal(route[0])
    program = shlex.join([*route[1], "sh", "-c", 'echo ready $$. >&2; "$@" | tr a-z A-Z', "sh"])
    shell.type(line.format(program) + "\n")
    shell.expect(r"ready \d+\.")
    shell.type("word\n")
    shell.expect("WORD")


def test_background_job_stops_when_it_reads(launcher, terminal):
    shell = terminal()
    shell.type("set -b; " + shlex.join([*launcher, "--", "head", "-1"]) + " &\n")
    shell.expect("Stopped")
    shell.type("fg\ninput\n")
    shell.expect(r"report: Exit\(code=0")


def test_program_that_ignores_ctrl_z_keeps_the_terminal(launcher, terminal):
    shell = terminal()
    script = "trap '' TSTP; echo ready $$.; read line; echo got $line"
    shell.type(shlex.join([*launcher, "--", "sh", "-c", script]) + "\n")
    shell.expect(r"ready \d+\.")
    shell.type("\x1aword\n")
    assert "Stopped" not in shell.expect(r"[\s\S]*got word[\s\S]*report: ")[0]
