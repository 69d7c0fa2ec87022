"""The verdict on a command, however it ends, and the gate that rests on it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.kernel, pytest.mark.engines("probes", "preload")]

LOST = {1001: 1, 1002: 1, 1024: 50, 100001: 1}


def assert_states(result):
    assert result["complete"]
    assert result.sizes("lost") == LOST
    assert (result.sizes("indirect"), result.sizes("possible")) == ({2001: 1}, {3001: 1})
    assert result.sizes("reachable").keys() >= {4001, 4002}


@pytest.mark.parametrize(
    "flavour", ["static", "musl", "jemalloc", "tcmalloc", "mimalloc", "linked in"]
)
def test_each_state_under_each_allocator(leaks, build_with, flavour):
    result = leaks(build_with(flavour), "hideouts", "states")
    assert_states(result)
    assert result.sizes("reachable").keys() >= {4010, 4011, 4012}


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("return", 0),
        ("_exit", 3),
        ("raw-exit", 3),
        ("segv", -signal.SIGSEGV),
        ("kill", -signal.SIGKILL),
        ("crash-at-exit", -signal.SIGABRT),
    ],
)
def test_each_ending_while_other_threads_run(leaks, scenes, engine, ending, status):
    result = leaks(scenes, "hideouts", "states", "threads", ending)
    if (engine, ending) == ("preload", "kill"):  # Its memory has gone, but its blocks are known.
        assert (result.process.returncode, result["complete"]) == (status, False)
        assert result.sizes("unknown").items() >= LOST.items()
        assert "SIGKILL" in result.gap_text
        return
    assert_states(result)
    assert (result.process.returncode, result.process.stdout) == (status, "")
    assert (result.sizes("reachable")[4020], result.sizes("reachable")[4022]) == (1, 3)


def test_a_block_in_the_middle_of_realloc_keeps_its_children(leaks, build_with):
    result = leaks(build_with("jemalloc"), "threads")
    assert result.sizes("reachable")[4022] == 3
    assert not result.sizes("lost", "indirect")


def test_after_the_main_thread_has_left(leaks, scenes):
    result = leaks(scenes, "states", "leave")
    assert (result["complete"], result.sizes("lost")) == (True, LOST | {1030: 1})


def test_ctrl_c(scenes, tmp_path, engine):
    report = tmp_path / "result.json"
    command = [
        sys.executable,
        "-m",
        "bpfsee",
        "leaks",
        "--engine",
        engine,
        "-o",
        report,
        scenes,
        "hundred",
        "pause",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as tracer:
        assert tracer.stdout.readline() == b"ready\n"
        os.killpg(tracer.pid, signal.SIGINT)
    result = json.loads(report.read_text())
    assert (tracer.returncode, result["exit"]) == (-signal.SIGINT, {"signal": signal.SIGINT})
    assert result["totals"]["lost"] == {"blocks": 100, "bytes": 6400}


@pytest.mark.engines("probes")
def test_a_program_that_has_ended_can_be_overwritten(leaks, scenes, tmp_path):
    """Its memory is kept past its death, and that makes its file busy."""
    shutil.copy(scenes, tmp_path / "app")
    loop = 'for end in return segv kill raw-exit; do ./app hundred $end; cp "$0" app || exit; done'
    result = leaks("sh", "-c", f'"$0" overwrite ./app; {loop}', scenes, cwd=tmp_path)
    assert (result.process.returncode, result.process.stdout) == (0, "")
    assert result.sizes("lost")[64] == 2400


def test_leakcount(bpfsee, scenes):
    report = bpfsee("leaks", "--format", "leakcount", scenes, "hundred").stderr
    assert report == "LEAK\t64\n" * 100 + "TOTAL\t100\t6400\n"


def test_suppressions_of_both_kinds(leaks, scenes, tmp_path):
    (tmp_path / "lsan").write_bytes(b"\xef\xbb\xbf# known\r\nleak:hundred\r\nleak:unused\r\n")
    entry = ["{", "old", "Memcheck:Leak", "fun:*alloc", "...", "fun:states", "}"]
    (tmp_path / "valgrind").write_text("\n".join(entry))
    files = ["--suppressions", "lsan", "--suppressions", "valgrind"]
    result = leaks("--error-exitcode", 9, *files, scenes, "hundred", "states", cwd=tmp_path)
    hits = {hit["rule"]: hit["blocks"] for hit in result["suppressions"]}
    assert hits == {"leak:hundred": 100, "leak:unused": 0, "old": 57}
    assert result.process.returncode == 0


def test_the_gate_on_a_real_build(bpfsee, leaks, tmp_path, engine):
    (tmp_path / "app.c").write_text(
        "#include <stdlib.h>\n"
        "int main(int count, char **words) { void *p = malloc(77);\n"
        "if (count == 1) free(p); p = 0; return p == words; }\n"
    )
    (tmp_path / "Makefile").write_text("check: app\n\t./app $(LOSE)\n\tsort app.c\n")
    gate = ["--error-exitcode", 9]
    clean = bpfsee("leaks", "--engine", engine, *gate, "make", "check", cwd=tmp_path)
    assert (clean.returncode, clean.stderr.splitlines()[0]) == (0, "No leaks in your own programs")
    leaky = leaks(*gate, "make", "-B", "check", "LOSE=1", cwd=tmp_path)
    lost = [site for site in leaky["sites"] if site["state"] == "lost"]
    assert (leaky.process.returncode, leaky["complete"]) == (9, True)
    assert [(s["exe"], s["bytes"]) for s in lost if not s["distribution"]] == [("./app", 77)]
    assert {"ld", "sort"} <= {os.path.basename(site["exe"]) for site in lost}
    chosen = leaks(*gate, "--process", "sort", "make", "check", cwd=tmp_path)
    assert chosen.process.returncode == 9
    assert {os.path.basename(site["exe"]) for site in chosen["sites"]} == {"sort"}


def test_leftovers_in_waiting_threads_hide_no_leak(leaks, build):
    result = leaks("--", build("heap_workers.c", "-Wl,-z,now"))
    assert result.sizes("lost") == {400: 3}
    assert 4001 in result.sizes("reachable")
