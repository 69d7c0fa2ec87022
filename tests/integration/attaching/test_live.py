"""-d, the live screen and --listen."""

import json
import shlex
import shutil
import subprocess
import sys
import urllib.request

import pytest
from integration.attaching.rig import eventually, free_port

pytestmark = pytest.mark.kernel


def test_duration_and_intervals(bpfsee, puppet):
    process = bpfsee("syscalls", "-p", puppet.pid, "-d", "0.2s", "-i", 0.05)
    assert process.returncode == 0
    assert process.stderr.startswith(f"bpfsee: tracing pid {puppet.pid} for 0.2 s\n")
    times = [json.loads(line)["wall_ns"] for line in process.stdout.splitlines()]
    assert times == sorted(times) and times[-1] >= 0.2e9 and len(times) <= 5


def test_screen_at_80_columns(puppet, cleanup, tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")

    def tmux(*words):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path / "socket", *words]
        return subprocess.check_output(command, text=True)

    def shows(*words):
        screen = tmux("capture-pane", "-p", "-J")
        return all(word in screen for word in words) and screen

    bpfsee = [sys.executable, "-m", "bpfsee", "calls", "-p", str(puppet.pid), "-i", "0.1"]
    script = f"trap : INT; {shlex.join(bpfsee)}; echo status $?; read line"
    tmux("new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", script)
    cleanup.callback(tmux, "kill-server")
    screen = eventually(lambda: puppet("work", 1) and shows("getppid", "/S"))
    assert max(map(len, screen.splitlines())) <= 80
    tmux("send-keys", "C-c")
    assert eventually(lambda: shows("getppid", "status 0")).count("FUNCTION") == 1


def test_listen(puppet, trace):
    port = free_port()
    tracer = trace("calls", "-p", puppet.pid, "--listen", f"127.0.0.1:{port}")
    puppet("work", 17)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_counted():
        with direct.open(f"http://127.0.0.1:{port}/metrics") as response:
            lines = response.read().decode().splitlines()
        return any("getppid" in line and line.endswith((" 17", " 17.0")) for line in lines)

    eventually(is_counted)
    tracer.process.terminate()
    assert tracer.process.wait() == 0
