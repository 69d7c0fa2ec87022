"""`-p`, `--cgroup` and `--all`."""

import os
import subprocess
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.kernel


def rows_of(result, pid=None):
    return {row["name"]: row for row in result["syscalls"] if row["pid"] == pid}


@pytest.fixture
def cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [Path(fields[1]) for fields in mounts if fields[2] == "cgroup2"]
    if not roots or not os.access(roots[0], os.W_OK):
        pytest.skip("no cgroup v2 hierarchy can be written to")
    folder = roots[0] / f"bpfsee-syscalls-{os.getpid()}"
    (folder / "inside").mkdir(parents=True)
    (folder / "outside").mkdir()
    yield folder
    for each in (folder / "inside", folder / "outside", folder):
        each.rmdir()


@pytest.mark.core
@pytest.mark.parametrize("how", [("--by", "fd"), ("--count-only",)])
def test_calls_that_were_blocked_before_and_still_are(serve, attached, cases, how):
    server, bystander = serve(cases, "serve"), serve(cases, "serve")
    with attached(*how, "-p", server.pid) as results:
        time.sleep(0.2)
        server.send(1234)
        bystander.send(99)
        time.sleep(0.1)
    [result] = results
    rows = rows_of(result)
    assert {name: (row["calls"], row["blocked"]) for name, row in rows.items()} == {
        "getppid": (1234, 0),
        "write": (1, 0),
        "read": (3, 2),  # one returns, one follows it, and one waits throughout
        "epoll_wait": (1, 1),
    }
    subjects = {call["subject"] for call in result["blocked"]}
    assert {"anon_inode:[eventpoll]", os.readlink(f"/proc/{server.pid}/fd/0")} < subjects
    if "fd" in how:
        assert rows["epoll_wait"]["blocked_ns"] == pytest.approx(result["wall_ns"], abs=0.1e9)
        assert rows["read"]["total_ns"] - rows["read"]["blocked_ns"] >= 0.2e9
        names = {row["name"]: row for row in result["descriptors"]}
        assert names["anon_inode:[eventpoll]"]["total_ns"] == rows["epoll_wait"]["blocked_ns"]
        assert names[os.readlink(f"/proc/{server.pid}/fd/0")]["read_bytes"] == 5


def test_intervals_add_up(serve, attached, cases):
    server = serve(cases, "serve")
    with attached("-i", 0.05, "-e", "getppid", "-p", server.pid) as results:
        for _ in range(5):
            server.send(100_001)
            time.sleep(0.12)
    calls = [result["syscalls"][0]["calls"] for result in results if result["syscalls"]]
    assert calls == sorted(calls) and calls[-1] == 500_005
    assert len({count for count in calls if count % 100_001 == 0}) > 2


@pytest.mark.parametrize("engine", ["probes"], indirect=True)
def test_max_overhead_ends_the_trace(syscalls, serve, cases):
    server = serve(cases, "serve")
    print(10**12, file=server.process.stdin, flush=True)
    result = syscalls("--max-overhead", 1, "-d", 30, "-p", server.pid)
    assert result["wall_ns"] < 10e9 and result["rows"]["getppid"]["calls"] > 0
    assert not result["complete"] and "ended early" in result["gaps"][0]["cause"]


@pytest.mark.core
@pytest.mark.parametrize("how", [(), ("--count-only",)])
def test_a_cgroup_as_processes_come_and_go(cgroup, serve, attached, cases, how):
    leaver, joiner = serve(cases, "serve"), serve(cases, "serve")
    members = cgroup / "inside" / "cgroup.procs"
    members.write_text(str(leaver.pid))
    with attached(*how, "-e", "getppid", "--by", "process", "--cgroup", members.parent) as results:
        leaver.send(10)
        joiner.send(200)
        members.write_text(str(joiner.pid))
        (cgroup / "outside" / "cgroup.procs").write_text(str(leaver.pid))
        leaver.send(3000)
        joiner.send(40)
        script = f'echo $$ > {members}; exec "$0" threads'
        with subprocess.Popen(["sh", "-c", script, cases]) as newcomer:
            pass
    found = {row["pid"]: row["calls"] for row in results[0]["syscalls"]}
    assert found == {leaver.pid: 10, joiner.pid: 40, newcomer.pid: 10_000}


def test_a_cgroup_is_added_up_by_name(cgroup, serve, attached, cases):
    servers = [serve(cases, "serve") for _ in range(3)]
    for server in servers:
        (cgroup / "inside" / "cgroup.procs").write_text(str(server.pid))
    with attached("-e", "getppid", "--hist", "--cgroup", cgroup / "inside") as results:
        for server in servers:
            server.send(100)
    [row] = results[0]["syscalls"]
    assert (row["pid"], row["comm"], row["calls"]) == (None, cases.name, 300)


@pytest.mark.guest
@pytest.mark.core
def test_all_sees_everyone_but_bpfsee(serve, attached, cases):
    server = serve(cases, "serve")
    with attached("--all", "--by", "process") as results:
        server.send(321)
    assert rows_of(results[0], server.pid)["getppid"]["calls"] == 321
    assert "bpf" not in {row["name"] for row in results[0]["syscalls"]}


@pytest.mark.core
def test_stacks_of_threads_that_never_wake(serve, attached, cases):
    with attached("--stacks", "-p", serve(cases, "serve").pid) as results:
        pass
    functions = {
        next(frame["function"] for frame in caller["stack"] if frame["module"] == cases.name)
        for row in results[0]["syscalls"]
        for caller in row["callers"]
    }
    assert functions == {"serve", "wait_in_read", "wait_in_epoll"}
