"""Which path, which slow call, and what a blocked call waits for."""

import fcntl
import json
import os
import subprocess
import sys
import time

import pytest
from conftest import wait_until

pytestmark = pytest.mark.kernel


def paths_under(result, folder):
    return {
        (row["syscall"], row["path"].removeprefix(str(folder))): (row["calls"], row["errors"])
        for row in result["paths"]
        if row["path"].startswith(str(folder))
    }


FAILURES = {
    ("openat", "/absent.conf"): (3, {"ENOENT": 3}),
    ("access", "/moved/below"): (1, {"ENOTDIR": 1}),
    ("connect", "/sub/no.sock"): (1, {"ENOENT": 1}),
    ("execve", "/sub/absent"): (1, {"ENOENT": 1}),
}


@pytest.mark.core
@pytest.mark.parametrize(("size", "how"), [("-m64", ()), ("-m32", ("--count-only",))])
def test_each_path_is_resolved_and_counted(syscalls, build, tmp_path, size, how):
    program = build("syscall_cases", "-w", size)
    result = syscalls("--by", "path", *how, "--", program, "paths", tmp_path)
    once = (1, {})
    assert paths_under(result, tmp_path) == {
        **FAILURES,
        ("chdir", ""): once,
        ("mkdir", "/sub"): once,
        ("openat", "/sub"): once,
        ("openat", "/sub/made"): once,
        ("renameat", "/sub/made"): once,
        ("renameat", "/moved"): once,
        ("symlink", "/link"): once,
        ("chdir", "/sub"): once,
        ("symlink", "/sub/program"): once,
        ("execve", "/sub/program"): once,
    }
    assert paths_under(result, "(unreadable)") == {("rmdir", ""): (1, {"EFAULT": 1})}
    assert result["complete"] and not result["gaps"]


def test_failed_shows_paths_unasked(syscalls, cases, tmp_path):
    result = syscalls("--failed", "--count-only", "--", cases, "paths", tmp_path)
    assert paths_under(result, tmp_path) == FAILURES
    assert result["only_failed"]


def test_paths_past_the_limit_are_pooled(syscalls):
    script = "for n in $(seq 300); do test -e /no/such/$n; done"
    result = syscalls("--failed", "--max-rows", 100, "-e", "%%stat", "--", "sh", "-c", script)
    calls = {row["path"]: row["calls"] for row in result["paths"]}
    assert len(calls) <= 101 and calls["(other)"] >= 200 and not result["complete"]
    assert sum(calls.values()) == sum(row["calls"] for row in result["syscalls"])


@pytest.mark.core
def test_a_slow_call_has_its_file_and_stack(syscalls, cases, tmp_path):
    (lock := tmp_path / "db.lock").touch()
    began_ns = time.time_ns()
    result = syscalls("--slower-than", "100ms", "--", cases, "slow-lock", lock)
    [call] = [call for call in result["slow"] if call["syscall"] == "flock"]
    assert (call["subject"], call["arguments"][1:], call["result"]) == (str(lock), [2], 0)
    assert 0.1e9 <= call["duration_ns"] == result["rows"]["flock"]["max_ns"]
    assert 0 <= call["at_ns"] <= result["wall_ns"] - call["duration_ns"]
    assert began_ns < call["unix_ns"] < time.time_ns()
    own = [frame["function"] for frame in call["stack"] if frame["module"] == cases.name]
    assert own == ["take_lock", "slow_lock", "main"]
    assert len(result["slow"]) == sum(row["slow"] for row in result["syscalls"])
    # It was shown live too, and the child's sleep, which is an idle wait, was not.
    assert f"{lock} = 0" in result["stderr"] and "nanosleep" not in result["stderr"]


def test_a_flood_of_slow_calls_keeps_the_slowest(syscalls, cases):
    result = syscalls("--slower-than", "0ns", "-e", "getppid", "--", cases, "threads")
    row = result["rows"]["getppid"]
    assert (row["slow"], len(result["slow"])) == (10_000, 1000)
    assert result["slow"][0]["duration_ns"] == row["max_ns"] or not result["complete"]


def test_blocked_calls_show_what_they_wait_for(engine, cases, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "bpfsee", "syscalls", "--engine", engine, "-i", "0.05"]
    command += ["-o", report, "--slower-than", "1ms", "--", cases, "stuck", tmp_path]

    def blocked():
        lines = report.read_text().split("\n")[:-1] if report.exists() else []
        calls = json.loads(lines[-1])["slow"] if lines else []
        return {call["syscall"]: call for call in calls if call["blocked"]}

    with open(tmp_path / "whole.lock", "w") as whole, open(tmp_path / "range.lock", "w") as part:
        fcntl.flock(whole, fcntl.LOCK_EX)
        fcntl.lockf(part, fcntl.LOCK_EX)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tracer:
            try:
                mutex = tracer.stdout.readline().strip()
                wait_until(lambda: {"futex", "openat", "flock", "fcntl"} <= blocked().keys())
                calls = blocked()
            finally:
                tracer.terminate()
    assert calls["futex"]["subject"] == f"futex {mutex}"
    assert calls["openat"]["subject"] == f"{tmp_path}/fifo"
    for name, file in (("flock", "whole.lock"), ("fcntl", "range.lock")):
        assert calls[name]["subject"] == f"{tmp_path}/{file}"
        assert calls[name]["holder"].endswith(f"({os.getpid()})")
    assert "take_lock" in [frame["function"] for frame in calls["flock"]["stack"]]
