"""Faults reach stdio, plugins and other languages, and a finding leads to its cause."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import BPFSEE, wait_until
from integration.test_fault import rules, run

from bpfsee.hunt.run import HuntOptions, hunt
from bpfsee.processes import procfs

WORKLOADS = Path(__file__).parents[1] / "workloads/faults"
BUGS = {
    "stdio-read": ("wrong-output", "read"),
    "stdio-write": ("wrong-output", "write"),
    "ftruncate": ("crash", "ftruncate"),
    "mmap": ("crash", "mmap"),
    "waitpid": ("wrong-output", "waitpid"),
    "readdir": ("wrong-output", "getdents"),
    "hang": ("hang", "read"),
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("input").write_text("".join(f"line {number}\n" for number in range(2000)))


def hunt_in(*argv, **options):
    timeout = 0.4 if "hang" in argv and "mended" not in argv else None
    options = HuntOptions(watch=("out",), mixes=1, timeout=timeout, **options)
    return hunt(list(map(str, argv)), options)


def found(result):
    return [(finding.outcome, finding.function) for finding in result.findings]


def marks_in(stack):
    """Returns the workloads' lines that the stack goes through."""
    own = [frame for frame in stack if frame.file and Path(frame.file).parent.name == "faults"]
    return "".join(
        (WORKLOADS / Path(frame.file).name).read_text().splitlines()[frame.line - 1]
        for frame in own
    )


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_found_with_its_lines_and_its_twin_is_clean(build, bug):
    program = build("faults/reach.c")
    result = hunt_in(program, bug)
    assert found(result) == [BUGS[bug]]
    (finding,) = result.findings
    assert f"/* {bug} */" in marks_in(finding.stack)
    if finding.outcome != "wrong-output":
        assert ("stands" if bug == "hang" else "dies") in marks_in(finding.crash_stack)
    mended = hunt_in(program, bug, "mended")
    assert (mended.findings, mended.notices, mended.gaps) == ([], [], [])
    assert sum(mended.tried.values()) == mended.sites


@pytest.mark.parametrize("source", ["copier.cpp", "copier.rs"])
def test_a_lost_read_error_is_found_in_other_languages(build, source):
    program = build(f"faults/{source}")
    wrong = [each for each in hunt_in(program, "copy").findings if each.function == "read"]
    assert [each.outcome for each in wrong] == ["wrong-output"]
    assert "/* copier */" in marks_in(wrong[0].stack)
    assert not hunt_in(program, "copy", "mended").failed


def test_findings_fold_by_cause(build, bpfsee):
    program = build("faults/reach.c")
    report = bpfsee("hunt", "--", program, "two-bugs").stderr
    assert "1. crash" in report and "2. crash" in report and report.count("it died at") == 2
    (finding,) = hunt_in(program, "one-exit").findings
    assert (finding.function, finding.alike) == ("dup", 2)


def test_a_change_of_output_counts_when_the_clean_status_is_not_0(build):
    script = f"{build('faults/reach.c')} stdio-read 2>&1 || exit 2; exit 1"
    assert ("wrong-output", "read") in found(hunt_in("sh", "-c", script, only="fail"))


def test_a_replay_stops_in_gdb_at_the_fault_of_a_child(build, bpfsee):
    argv = ("sh", "-c", f"{build('faults/reach.c')} mmap; true")
    typed = "info line\ncontinue\nkill\nquit\n"
    said = bpfsee("fault", "--gdb", "--replay", "--fail", "mmap", "--", *argv, input=typed).stdout
    at_the_fault, _, afterwards = said.partition("SIGSEGV")
    assert "/* mmap */" in at_the_fault and "/* dies */" in afterwards
    assert bpfsee("fault", "--gdb", "--", "true").returncode == 2


def test_fault_shows_where_the_program_died(build):
    result, _ = run(build("faults/reach.c"), "mmap", rules=rules("mmap"))
    assert result.exit.signal == result.crash_signal == signal.SIGSEGV
    assert "/* dies */" in marks_in(result.crash_stack)


def plugin(build, ballast=1):
    return build("faults/plugins.c", "-shared", "-fPIC", f"-DBALLAST={ballast}", "-lm")


@pytest.mark.parametrize("how", ["deep", "apart"])
def test_a_plugin_that_goes_round_the_preload_is_faulted(build, how):
    argv = (build("faults/plugins.c"), how, plugin(build))
    result, lines = run(*argv, rules=rules("read:EIO"))
    assert (lines, result.injected, result.gaps) == ({"errors": "505"}, 2, [])
    result, _ = run(*argv, rules=rules("malloc:nth=999"))
    assert result.complete == (how == "deep")


@pytest.mark.parametrize("quirks", [(), ("inexact-math",)])
def test_libm_can_be_unloaded_and_is_not_faked(build, quirks):
    plugins = (plugin(build), plugin(build, 3_000_000))
    _, lines = run(build("faults/plugins.c"), "unload", *plugins, quirks=quirks)
    assert lines == {"cos": "1" if quirks else "0", "power2": "8.000", "power3": "8.000"}


@pytest.fixture
def touchy(build):
    library = build("faults/touchy.c", "-shared", "-fPIC", "-DLIBRARY", "-fno-builtin")
    return build("faults/touchy.c", "-fno-builtin", str(library))


@pytest.mark.parametrize("quirks", [(), ("inexact-math",)])
def test_each_call_goes_to_the_function_that_it_was_linked_with(touchy, quirks):
    Path("plain").write_text("exit 7")
    Path("plain").chmod(0o755)
    _, lines = run(touchy, quirks=quirks)
    assert lines == {"own": "log", "new-spawn": "8", "old-spawn": "0", "status": "7"}


def test_a_sandboxed_program_lives_and_is_a_gap(touchy):
    result, lines = run(touchy, "sandbox", seed=0, log="log")
    assert (result.exit.code, lines, result.injected) == (0, {"old": "fd", "new": "fd"}, 6)
    assert ["seccomp" in gap.cause for gap in result.gaps] == [True]


def test_an_allocator_in_the_executable_is_a_gap(build):
    program = build("faults/reach.c", "-l:libjemalloc.a", "-lm", "-lstdc++")
    result, _ = run(program, "two-bugs", rules=rules("malloc"))
    assert ["allocator of their own" in gap.cause for gap in result.gaps] == [True]


def test_a_signal_after_the_program_has_ended_costs_no_report_or_log():
    """The log is a pipe that is too small, so bpfsee is still writing it when the signal comes."""
    os.mkfifo("log")
    argv = ["fault", "--seed", "0", "--log", "log", "--", "gzip", "-k", "input"]
    with (
        subprocess.Popen([*BPFSEE, *argv], stderr=subprocess.PIPE, text=True) as process,
        open("log") as log,
    ):
        first = log.readline()
        process.send_signal(signal.SIGTERM)
        lines = len([first, *log])
        report = process.communicate()[1]
    counts = [int(word.replace(",", "")) for word in report.split()[1:6:4]]
    assert process.returncode == 0 and lines == sum(counts) > 10_000


def test_a_trial_stops_while_bpfsee_is_stopped():
    argv = ["hunt", "--", "sh", "-c", "echo $$ > pid; exec sleep 600"]
    with subprocess.Popen([*BPFSEE, *argv], stdin=subprocess.DEVNULL) as process:
        try:
            pid = int(wait_until(lambda: Path("pid").exists() and Path("pid").read_text()))
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: procfs.stat(pid)[0] == b"T")
            process.send_signal(signal.SIGCONT)
            wait_until(lambda: procfs.stat(pid)[0] == b"S")
        finally:
            process.kill()


@pytest.mark.kernel
def test_a_hunt_for_leaks_has_the_gaps_of_its_runs(build):
    result = hunt_in(build("faults/reach.c", "-fsanitize=address"), "hang", "mended", leaks=True)
    assert any("checked for leaks" in gap.cause for gap in result.gaps) and not result.complete
