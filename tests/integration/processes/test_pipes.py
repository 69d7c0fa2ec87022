"""When a launched program closes a pipe, the other end notices at once."""

import json
import os
import select
import subprocess

import pytest
from conftest import BPFSEE

TRACERS = [pytest.param(name, marks=pytest.mark.kernel) for name in ("calls", "syscalls", "leaks")]
OTHER_ENGINES = ["fault --engine ptrace", "syscalls --engine ptrace", "leaks --engine preload"]


def check_pipes_end(command):
    """The program closes its stdin, its stdout and a further pipe, and then waits for us."""
    extra, programs_extra = os.pipe()
    programs_gate, gate = os.pipe()
    script = f"echo asked; exec <&- >&- {programs_extra}>&-; read -u {programs_gate}; exit 7"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*command, "--", "bash", "-c", script],
        pass_fds=(programs_extra, programs_gate),
        bufsize=0,
        cwd="/",
        **pipes,
    ) as process:
        os.close(programs_extra)
        os.close(programs_gate)
        try:
            assert process.stdout.readline() == b"asked\n", process.stderr.read()
            for end in (process.stdin, process.stdout, extra):
                closed = select.poll()
                closed.register(end, 0)
                assert closed.poll(30_000), end
            with pytest.raises(BrokenPipeError):
                process.stdin.write(b"too late")
        finally:
            os.close(gate)
            os.close(extra)
        assert process.stderr.read()  # the report still comes
    assert process.returncode == 7


@pytest.mark.parametrize("words", ["fault", *TRACERS, *OTHER_ENGINES])
def test_closed_pipes_end(words):
    check_pipes_end([*BPFSEE, *words.split()])


def test_closed_pipes_end_through_sudo(as_user, launcher):
    check_pipes_end([*as_user(), *launcher, "--root"])


def test_a_report_on_stdout_keeps_that_pipe_open(bpfsee):
    ran = bpfsee("fault", "--format", "json", "-o", "-", "--", "sh", "-c", "exec >&-")
    assert json.loads(ran.stdout)["kind"] == "fault"


@pytest.mark.parametrize("subcommand", ["fault", *TRACERS])
def test_an_unwritable_report_is_refused_before_the_setup_runs(bpfsee, subcommand, tmp_path):
    ran = bpfsee(subcommand, "--setup", "touch ran", "-o", "no/a.json", "--", "true", cwd=tmp_path)
    assert (ran.returncode, os.listdir(tmp_path)) == (125, [])
    assert "can't write the report" in ran.stderr
