"""The recording libraries among frames of every shape, signed ones too where the CPU has them."""

import os

import pytest

HARDENING = ["-mbranch-protection=standard"] if os.uname().machine == "aarch64" else []
CALLERS = {101: "large_frame", 102: "varying_frame", 103: "aligned_frame", 104: "in_thread"}


@pytest.fixture(scope="module")
def library(build):
    flags = ("-O2", "-DLIBRARY", "-shared", "-fPIC", *HARDENING)
    return build("frame_shapes.cpp", *flags, output="libshapes.so")


@pytest.fixture(scope="module")
def program(build, library):
    return build("frame_shapes.cpp", "-O2", *HARDENING, str(library))


def test_leaks_have_whole_stacks(result_of, program):
    result, _ = result_of("leaks", "--engine", "preload", "--", program, "with a signal")
    lost = [site for site in result["sites"] if site["state"] == "lost"]
    stacks = {site["sizes"][0][0]: [frame["function"] for frame in site["stack"]] for site in lost}
    assert {size: stack[2] for size, stack in stacks.items()} == CALLERS | {105: "on_alarm"}
    assert stacks[101][3:5] == ["varying_frame", "main"]
    assert stacks[105][stacks[105].index("main") - 1] == "interrupted_leaf"
    assert result["complete"], result["gaps"]


def test_calls_are_counted_and_exceptions_pass(result_of, program, library):
    result, process = result_of("calls", "--engine", "preload", "--lib", library, "--", program)
    assert "caught 300, letters 4000, status 7" in process.stdout
    calls = {name: row["calls"] for row in result["functions"] for name in row["names"]}
    assert (calls["call_back"], calls["backtrace"], calls["strtod"]) == (600, 4, 1)
