"""Targets whose files and PIDs are not the ones that bpfsee would find by name."""

import os
import shutil

import pytest
from integration.attaching.rig import CONTAINER, PROBING_TOOLS, TOOLS, WAITS, units

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("tool", ["calls", pytest.param("leaks", marks=pytest.mark.core)])
def test_container_whose_libc_was_upgraded(tool, start, trace, image):
    puppet = start(*CONTAINER, f"--root={image}", "/puppet")
    assert puppet.own_pid == 1
    libc = image / "lib/x86_64-linux-gnu/libc.so.6"
    os.replace(shutil.copy(libc, image / "new"), libc)
    tracer = trace(tool, "-p", puppet.pid, **WAITS)
    puppet("work", 12)
    (image / "puppet").touch()
    os.utime(f"/proc/{puppet.pid}/map_files/{_libc_span(puppet.pid)}")
    puppet("dlopen", 5, "/plugin.so")
    puppet("work", 10)
    shutil.rmtree(image)
    result = tracer.last()
    assert (units(result, puppet.pid), units(result, puppet.pid, plugin=True)) == (22, 5)
    assert result["complete"], result["gaps"]


def _libc_span(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return next(line.split()[0] for line in maps if "libc.so" in line)


@pytest.mark.parametrize("tool", TOOLS)
def test_container_with_musl(tool, start, trace, build, tmp_path):
    shutil.copy(build("puppet.c", "-fno-builtin", compiler="musl-gcc"), tmp_path)
    (tmp_path / "lib").mkdir()
    shutil.copy("/lib/ld-musl-x86_64.so.1", tmp_path / "lib")
    puppet = start(*CONTAINER, f"--root={tmp_path}", "/puppet")
    tracer = trace(tool, "-p", puppet.pid)
    puppet("hire")
    puppet("share", 25)
    result = tracer.last()
    assert units(result, puppet.pid) == 25
    assert result["complete"], result["gaps"]


@pytest.mark.parametrize("tool", TOOLS)
def test_bpfsee_in_a_pid_namespace(tool, start, trace, program, plugin):
    puppet = start(*CONTAINER, "--mount-proc", program)
    inside = ["nsenter", "--pid", "--mount", "--root", f"--target={puppet.pid}"]
    tracer = trace(tool, "-p", 1, prefix=inside, **WAITS)
    puppet("work", 8)
    puppet("dlopen", 2, plugin)
    result = tracer.fresh()
    assert (units(result, 1), units(result, 1, plugin=True), result["complete"]) == (8, 2, True)
    tracer.assert_counts_once(puppet, puppet("fork"))


@pytest.mark.parametrize("tool", PROBING_TOOLS)
def test_exec_into_an_upgraded_libc(tool, start, trace, image):
    puppet = start(*CONTAINER, f"--root={image}", "/puppet")
    tracer = trace(tool, "-p", puppet.pid, **WAITS)
    libc = image / "lib/x86_64-linux-gnu/libc.so.6"
    os.replace(shutil.copy(libc, image / "new"), libc)
    puppet("exec", 0, "/puppet")
    puppet("work", 14)
    result = tracer.last()
    assert (units(result), result["complete"]) == (14, True)
