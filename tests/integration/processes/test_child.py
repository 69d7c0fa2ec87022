"""Child, as the tracers and the Python API use it."""

import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bpfsee.errors import UsageError
from bpfsee.processes.launch import Child, Launch
from bpfsee.results.common import Exit


def background(*argv, **options):
    return Child(Launch(tuple(map(str, argv)), foreground=False, **options))


def test_child_waits_for_start_and_stays_a_zombie_until_closed(tmp_path):
    with background("touch", tmp_path / "ran") as child:
        assert select.select([child], [], [], 0)[0] == []
        assert (child.poll(), os.listdir(tmp_path)) == (None, [])
        assert child.executable.endswith("/touch")
        child.start()
        assert child.wait() == child.poll() == Exit(code=0)
        assert "State:\tZ" in Path(f"/proc/{child.pid}/status").read_text()
    assert os.listdir(tmp_path) == ["ran"]
    assert not os.path.exists(f"/proc/{child.pid}")


@pytest.mark.parametrize("end", ["child.close()", "os.kill(os.getpid(), 9)"])
def test_command_that_was_not_started_never_runs(end):
    script = f"""
import os
from bpfsee.processes.launch import Child, Launch
child = Child(Launch(("echo", "ran")))
print("held", flush=True)
{end}"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"held\n"


def test_descriptors_and_variables_are_put_in_place(monkeypatch):
    monkeypatch.setenv("KEPT", "kept")
    monkeypatch.setenv("CHANGED", "old")
    reader, writer = os.pipe()
    script = f"echo $KEPT $CHANGED $PWD; echo error >&2; echo extra >&{writer}"
    places = {"stdout": writer, "stderr": writer, "keep_fds": (writer,)}
    with background("bash", "-c", script, env={"CHANGED": "new"}, cwd="/usr", **places) as child:
        os.close(writer)
        child.start()
        with open(reader) as output:
            assert output.read() == "kept new /usr\nerror\nextra\n"
        child.wait()


def test_children_of_many_threads_leave_nothing_behind():
    def run(code):
        with background("sh", "-c", f"exit {code}") as child:
            child.start()
            return child.wait().code

    def state():
        return os.listdir("/proc/self/fd"), signal.pthread_sigmask(signal.SIG_BLOCK, ())

    before = state()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(40))) == list(range(40))
    assert state() == before


def test_unknown_user_is_wrong_usage():
    with pytest.raises(UsageError, match="no user 'no-such-user'"):
        background("true", user="no-such-user")
