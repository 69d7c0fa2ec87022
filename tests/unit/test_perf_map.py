"""Names from a perf map, and the maps that must not be believed."""

import io
import os
import subprocess
from pathlib import Path

import pytest

from bpfsee.binaries import perf_map
from bpfsee.binaries.generated import GeneratedCode
from bpfsee.binaries.namer import Namer
from bpfsee.binaries.runtimes import runtime_in
from bpfsee.reporters.own_code import calling_frame
from bpfsee.results.common import Frame, Result


@pytest.mark.parametrize(
    ("name", "function", "file"),
    [
        ("JS:*get size /my app/a.js:12:3", "get size", "/my app/a.js"),
        ("LazyCompile:~ node:fs:7", "(anonymous, line 7)", "node:fs"),
        ("py::A.<locals>.f:<frozen os>", "A.<locals>.f", "<frozen os>"),
        ("int[] a.B.f(int, long)", "a.B.f(int, long)", None),
        ("StubRoutines (1)", "StubRoutines (1)", None),
    ],
)
def test_names(name, function, file):
    assert perf_map.frame_named(name) == Frame(function, file)


def test_only_code_that_was_replaced_during_the_trace_is_in_doubt():
    earlier = b"10 10 a\n10 10 b\n20 10 c\n30 10 JS:~f /a.js:1\n"
    text = earlier + b"0x20 0x0000000000000010 d\n30 10 JS:*f /a.js:1\n40 10 half writ"
    found = perf_map.look_up(io.BytesIO(text), [0xF, 0x1F, 0x20, 0x30, 0x40], len(earlier))
    assert {at: (each.frame.function, each.was_replaced) for at, each in found.items()} == {
        0x1F: ("b", False),
        0x20: ("d", True),
        0x30: ("f", False),
    }


@pytest.mark.parametrize("flaw", [None, "stale", "link", "fifo"])
def test_a_map_is_used_only_if_the_process_can_have_written_it(flaw, tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        path = Path(f"/tmp/perf-{process.pid}.map")
        code = GeneratedCode(process.pid, runtime_in("python3.12"))
        if flaw == "link":
            path.symlink_to(tmp_path / "secret")
        if flaw == "fifo":
            os.mkfifo(path)
        else:
            path.write_text("10 10 py::f:a.py\n")
        if flaw == "stale":
            os.utime(path, (0, 0))
        namer, result = Namer(), Result()
        [frame] = namer.name([(code, 0x11)], True).frames
        path.unlink()
    namer.add_gaps_to(result)
    assert frame.function == ("[generated code]" if flaw else "f")
    assert ["-X perf" in gap.advice for gap in result.gaps] == [True] * bool(flaw)


def test_a_map_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(perf_map, "MAX_SECONDS", 0.05)
    with open("/dev/zero", "rb") as endless, pytest.raises(TimeoutError):
        perf_map.look_up(endless, [1], 0)


@pytest.mark.parametrize(
    "name", ["JS:*handle /app/a.js:1:1", "py::f:/lib/python3.12/site-packages/a.py", "int a.B.f()"]
)
def test_the_users_own_frame_is_found_behind_the_runtimes(name):
    runtimes = ["JS:*open node:fs:1", "py::f:/lib/python3.12/os.py", "int java.io.File.length()"]
    native = Frame("uv_fs_open", "fs.c", 1, "node"), Frame("JVM_Sleep", module="libjvm.so")
    stack = (*native, Frame("[generated code]"), *map(perf_map.frame_named, [*runtimes, name]))
    assert calling_frame(stack) == stack[-1]


def test_code_that_java_compiled_after_writing_its_map_is_a_gap():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        path = Path(f"/tmp/perf-{process.pid}.map")
        code, namer, result = GeneratedCode(process.pid, runtime_in("libjvm.so")), Namer(), Result()
        path.write_text("10 10 Interpreter\n")
        namer.name([(code, 0x11), (code, 0x99)], True)
        path.unlink()
    namer.add_gaps_to(result)
    assert [gap.count for gap in result.gaps if "jcmd" in gap.advice] == [1]
