"""--all and --allow-bystanders. They put probes in every process, so they run only in a guest."""

import shutil

import pytest
from integration.attaching.rig import CONTAINER, TOOLS, altered_code, eventually, units

pytestmark = [pytest.mark.kernel, pytest.mark.guest]


@pytest.mark.parametrize("tool", TOOLS)
def test_all_counts_old_new_and_gone_processes(tool, start, trace, program, plugin, tmp_path):
    old = start()
    old("dlopen", 0, plugin)
    tracer = trace(tool, "--all")
    links = tracer.links()
    old("work", 3)
    child = old("fork")
    old("dlopen", 4, plugin)
    old("exit")
    gone = start(shutil.copy(program, tmp_path / "gone"))
    tracer.fresh()  # Its stacks can be walked once bpfsee has seen its files.
    gone("work", 50)
    gone.end()
    (tmp_path / "gone").unlink()
    old("churn", 20)
    assert tracer.links() < links + 5
    result = tracer.last()
    assert units(result, old.pid) == 3
    assert units(result, child, plugin=True) == 4
    assert units(result, gone.pid) == 50, result["gaps"]
    assert units(result) >= 73
    rows = result.get("functions") or result.get("syscalls") or result["sites"]
    assert any("gone" in row.get("comm", row.get("exe")) for row in rows if row["pid"] == gone.pid)
    assert tracer.pid not in {row["pid"] for row in rows}
    eventually(lambda: not altered_code(old.pid))


def test_containers_of_one_image_count_once(start, trace, image, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "root").mkdir()
    overlay = f"mount -t overlay -o lowerdir={image}:{tmp_path}/empty overlay {tmp_path}/root"
    command = [*CONTAINER, "sh", "-c", f"{overlay} && exec chroot {tmp_path}/root /puppet"]
    puppets = [start(*command), start(*command)]
    tracer = trace("calls", "--all")
    puppets.append(start(*command))
    tracer.fresh()
    for puppet in puppets:
        puppet("dlopen", 10, "/plugin.so")
    result = tracer.last()
    assert [units(result, puppet.pid, plugin=True) for puppet in puppets] == [10, 10, 10]


def test_bystanders_pay_for_a_large_cgroup_and_are_not_counted(start, trace, cgroups):
    puppet, bystander = start(), start()
    cgroups.add(puppet.pid)
    for _ in range(101):
        puppet("sleeper")
    tracer = trace("calls", "--cgroup", cgroups.path, "--allow-bystanders")
    puppet("churn", 20)
    bystander("work", 1000)
    assert altered_code(bystander.pid)
    result = tracer.fresh()
    assert (units(result), result["complete"]) == (20, True)
    tracer.process.kill()
    eventually(lambda: not altered_code(bystander.pid))
