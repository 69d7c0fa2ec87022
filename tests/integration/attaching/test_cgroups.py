"""--cgroup, and processes that come and go."""

import os
import shutil

import pytest
from integration.attaching.rig import (
    PROBING_TOOLS,
    TOOLS,
    altered_code,
    eventually,
    gap,
    late_pids,
    status,
    units,
)

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("tool", [*PROBING_TOOLS, pytest.param("syscalls", marks=pytest.mark.core)])
def test_processes_move_in_and_out(tool, start, trace, cgroups):
    traced, elsewhere = cgroups.child(), cgroups.child()
    below = traced.child()
    resident, visitor = start(), start()
    traced.add(resident.pid)
    tracer = trace(tool, "--cgroup", traced.path)
    resident("work", 6)
    below.add(resident.pid)
    resident("work", 4)
    visitor("work", 1000)
    assert not altered_code(visitor.pid)
    assert tracer.fresh()["complete"]

    for _ in range(2):
        below.add(visitor.pid)
        tracer.assert_counts_once(visitor)
        elsewhere.add(visitor.pid)
        visitor("work", 1000)
        child = visitor("fork")
        visitor("work", 1000)
        eventually(lambda pids=(visitor.pid, child): not any(map(altered_code, pids)))
        visitor("exit")
    resident.end()
    result = tracer.last()
    assert units(result, resident.pid) == 10
    assert 200 < units(result, visitor.pid) < 1000
    assert units(result) == 10 + units(result, visitor.pid)
    assert result["complete"] == (tool == "syscalls"), result["gaps"]
    if tool == "calls":
        assert late_pids(result) == {visitor.pid}
        assert {row["comm"] for row in result["functions"]} == {"puppet"}


@pytest.mark.parametrize("tool", TOOLS)
def test_nothing_piles_up_under_churn(tool, puppet, trace, cgroups):
    cgroups.add(puppet.pid)
    tracer = trace(tool, "--cgroup", cgroups.path)
    links, descriptors = tracer.links(), len(tracer.descriptors())
    for program in ("", "/bin/true") * 3:
        puppet("churn", 100, program)
        assert tracer.links() + int(status(tracer.pid, "Threads")) < links + 100
    eventually(lambda: tracer.links() == links and len(tracer.descriptors()) < descriptors + 10)
    tracer.assert_counts_once(puppet)
    result = tracer.last()
    if tool == "syscalls":
        assert units(result) - units(result, puppet.pid) == 300 and result["complete"]
    else:
        assert gap(result, "before their probes")["count"] == 600


def test_a_large_cgroup_is_refused_or_left_out(bpfsee, puppet, trace, cgroups):
    cgroups.add(puppet.pid)
    tracer = trace("calls", "--cgroup", cgroups.path)
    sleepers = [puppet("sleeper") for _ in range(104)]
    eventually(lambda: gap(tracer.fresh(), "100 had them"))
    for target, way in (
        (["--cgroup", cgroups.path], "--allow-bystanders"),
        (["-p", puppet.pid, "--children"], "--all"),
    ):
        refusal = bpfsee("leaks", *target, "-d", 1)
        assert refusal.returncode == 125
        assert "105 processes" in refusal.stderr and way in refusal.stderr
    assert not altered_code(os.getpid())
    assert bpfsee("syscalls", "--cgroup", cgroups.path, "-d", 0.01).returncode == 0

    last = puppet("fork")
    eventually(lambda: gap(tracer.fresh(), "100 had them")["count"] == 6)  # before room is made
    for pid in sleepers[:10]:
        os.kill(pid, 9)
    tracer.assert_counts_once(puppet, last)
    assert gap(tracer.fresh(), "100 had them")["count"] == 6
    tracer.process.kill()
    tracer.process.wait()
    assert not any(map(altered_code, [puppet.pid, last, *sleepers[10:]]))


@pytest.mark.parametrize("tool", ["calls", "syscalls"])
def test_a_restarted_service_and_a_filter(tool, start, trace, cgroups, program, tmp_path):
    service = cgroups.child()
    tracer = trace(tool, "--cgroup", service.path, "--skip-process", "other")
    service.path.rmdir()
    service.path.mkdir()
    puppet, other = start(), start(shutil.copy(program, tmp_path / "other"))
    service.add(other.pid)
    service.add(puppet.pid)
    tracer.assert_counts_once(puppet)
    other("work", 5)
    result = tracer.last()
    assert gap(result, "made again") and not units(result, other.pid)


def test_paths_that_are_no_cgroup_of_processes(bpfsee, cgroups):
    threaded = cgroups.child()
    (threaded.path / "cgroup.type").write_text("threaded")
    for path, words in (("/no/such", "not a cgroup v2"), (threaded.path, "holds threads")):
        process = bpfsee("calls", "--cgroup", path)
        assert process.returncode == 125 and words in process.stderr
