"""Counts, errors and times of launched commands, against strace."""

import os
import re
from collections import Counter

import pytest

from bpfsee.analysis.syscalls.choice import CLASSES, Choice
from bpfsee.linux import check, libc

pytestmark = pytest.mark.kernel

CLONE_NEWNS = 0x20000

# Under the probes and without timing, only a call's exit has a hook.
both_ways = pytest.mark.parametrize(
    ("engine", "how"),
    [("probes", ()), ("probes", ("--count-only",)), ("ptrace", ())],
    ids=["probes", "probes-count-only", "ptrace"],
    indirect=["engine"],
)
both_sizes = pytest.mark.parametrize("size", ["-m64", "-m32"])


def counts(result):
    calls = Counter()
    for row in result["syscalls"]:
        is_unknown = row["name"].startswith("syscall_")
        calls["unknown" if is_unknown else row["name"]] += row["calls"]
    return calls


def with_unknowns_merged(calls):
    return Counter(re.sub(r"syscall_.*", "unknown", name) for name in calls.elements())


@both_ways
@both_sizes
def test_counts_equal_straces_for_a_process_tree(syscalls, strace, build, how, size):
    command = (build("syscall_cases", "-w", size), "mix")
    result = syscalls(*how, "--", *command)
    assert counts(result) == with_unknowns_merged(strace(*command))
    assert result["complete"] and not result["gaps"]
    abi = "i386" if size == "-m32" else "x86_64"
    own = {row["name"]: row for row in result["syscalls"] if row["abi"] == abi}
    assert own["openat"]["errors"]["ENOENT"] >= 5
    assert own["close"]["errors"] == {"EBADF": 1}
    assert own["syscall_999"]["errors"] == own["syscall_-1"]["errors"] == {"ENOSYS": 1}
    assert own["execveat"]["calls"] == own["socketpair"]["calls"] == 1
    assert (own["close"]["total_ns"] is None) == bool(how)


@pytest.mark.parametrize("engine", ["probes"], indirect=True)
def test_the_way_for_kernels_that_preempt_hooks_gives_the_same(syscalls, result_of, cases):
    def own_mounts():
        check(libc.unshare(CLONE_NEWNS))

    environment = {**os.environ, "BPFSEE_PERF_TRACEPOINTS": "1"}
    result, _ = result_of("syscalls", "--", cases, "mix", env=environment, preexec_fn=own_mounts)
    usual = syscalls("--", cases, "mix")
    assert counts(result) == counts(usual)
    errors = [{row["name"]: row["errors"] for row in each["syscalls"]} for each in (result, usual)]
    assert errors[0] == errors[1]


def test_counts_equal_straces_for_a_shell_script(syscalls, strace):
    command = ("sh", "-c", "ls -l /usr/lib >/dev/null; exec cat /etc/passwd /no/such/file")
    assert counts(syscalls("--", *command)) == strace(*command)


def test_each_abi_has_its_own_names(syscalls, cases):
    rows = syscalls("-e", "getpid,writev", "--", cases, "other-abis")["syscalls"]
    found = {(row["name"], row["abi"], row["nr"], row["calls"]) for row in rows}
    assert found == {("getpid", "i386", 20, 1), ("getpid", "x32", 1 << 30 | 39, 1)}


@both_ways
@both_sizes
def test_only_errors_that_the_program_sees_are_counted(syscalls, strace, build, how, size):
    command = (build("syscall_cases", "-w", size), "signals")
    result = syscalls(*how, "--", *command)
    assert counts(result) == strace(*command)
    rows = result["rows"]
    assert (rows["readv"]["calls"], rows["readv"]["errors"]) == (3, {"EINTR": 1})
    assert rows["pause"]["errors"] == {"EINTR": 1}
    assert rows["rt_sigreturn"]["errors"] == {}


@both_ways
def test_calls_that_seccomp_refuses_are_counted(syscalls, cases, how):
    rows = syscalls(*how, "--", cases, "refused", 56, 58)["rows"]
    for name in ("clone", "fork", "vfork"):
        assert (rows[name]["calls"], rows[name]["errors"]) == (1, {"EPERM": 1})


@pytest.mark.core
@both_ways
@pytest.mark.parametrize("case", ["waiters", "exec-from-thread"])
def test_threads_that_are_killed_in_a_call(syscalls, cases, how, case):
    rows = syscalls(*how, "--", cases, case)["rows"]
    for name in ("read", "epoll_wait"):
        assert (rows[name]["blocked"], rows[name]["errors"]) == (1, {})
        assert how or 0.1e9 < rows[name]["blocked_ns"] <= rows[name]["total_ns"]
    assert (rows["exit_group"]["calls"], rows["exit_group"]["blocked"]) == (1, 0)
    if case == "exec-from-thread":
        assert (rows["execve"]["calls"], rows["getppid"]["calls"]) == (2, 7)


def test_times_and_histograms(syscalls, cases):
    result = syscalls("--hist", "--", cases, "sleeps")
    row = result["rows"]["clock_nanosleep"]
    assert 100e6 <= row["total_ns"] <= result["wall_ns"]
    assert row["total_ns"] / 5 <= row["max_ns"] <= row["total_ns"] - 80e6
    assert all(bar["high_ns"] > 20e6 for bar in row["histogram"])
    assert row["histogram"][-1]["low_ns"] <= row["max_ns"] < row["histogram"][-1]["high_ns"]
    for row in result["syscalls"]:
        assert sum(bar["count"] for bar in row["histogram"]) == row["calls"]
    assert result["overhead_ns"] > 0


def test_failed_keeps_only_failures(syscalls, cases):
    rows = syscalls("--failed", "-e", "!access", "--", cases, "signals")["syscalls"]
    found = {row["name"]: (row["calls"], row["errors"]) for row in rows if row["name"] != "openat"}
    assert found == {"readv": (1, {"EINTR": 1}), "pause": (1, {"EINTR": 1})}


@pytest.mark.parametrize("choice", ["%file", "%net,%process", "!%memory,close"])
def test_e_chooses_as_straces_does(syscalls, strace, cases, choice):
    expected = strace(cases, "mix", options=("-e", f"trace={choice}"))
    found = counts(syscalls("-e", choice, "--", cases, "mix"))
    if not choice.startswith("!"):  # strace shows unknown numbers whatever is chosen
        expected = Counter({k: n for k, n in expected.items() if not k.startswith("syscall_")})
    assert found == with_unknowns_merged(expected)


@both_sizes
def test_every_class_has_straces_members(strace, build, size):
    command = (build("syscall_cases", "-w", size), "refused", "0", "450")
    everything = Choice(["all"])
    known = {name for name in strace(*command) if name in everything.names}
    assert len(known) > 300
    for name in CLASSES:
        theirs = known & strace(*command, options=("-e", f"trace=%{name}")).keys()
        assert set(filter(Choice([f"%{name}"]).admits, known)) == theirs, name


@pytest.mark.core
def test_by_thread(syscalls, cases):
    rows = syscalls("--by", "thread", "-e", "getppid", "--", cases, "threads")["syscalls"]
    assert {row["comm"]: row["calls"] for row in rows} == {
        f"worker-{n}": n * 1000 for n in (1, 2, 3, 4)
    }
    assert len({row["tid"] for row in rows}) == 4 and len({row["pid"] for row in rows}) == 1


def test_rows_are_bounded_under_thread_churn(syscalls, cases):
    result = syscalls("--by", "thread", "-e", "getppid", "--", cases, "churn", 14_000)
    assert counts(result) == {"getppid": 42_000}
    assert len(result["syscalls"]) < 13_500
    assert result["complete"] and "without a TID" in result["notes"][0]


def test_a_full_table_keeps_the_sums_and_says_so(syscalls, cases):
    result = syscalls("--by", "thread", "--max-rows", 5, "--", cases, "threads")
    assert counts(result)["getppid"] == 10_000
    assert not result["complete"] and "--max-rows" in result["gaps"][0]["advice"]


def test_by_process_and_process_under_churn(syscalls, strace):
    loop = ("sh", "-c", "for i in $(seq 300); do /bin/true; done")
    result = syscalls("--by", "process", "--process", "true", "--", *loop)
    assert counts(result) == {name: 300 * n for name, n in strace("/bin/true").items()}
    assert len({row["pid"] for row in result["syscalls"]}) == 300
    assert {row["comm"] for row in result["syscalls"]} == {"true"}


@pytest.mark.core
@pytest.mark.parametrize("how", [(), ("--failed",)])
def test_stacks_name_the_callers(syscalls, cases, how):
    callers = syscalls("--stacks", *how, "-e", "fsync", "--", cases, "callers")["rows"]["fsync"][
        "callers"
    ]
    calls = Counter()
    for caller in callers:
        functions = [
            frame["function"] for frame in caller["stack"] if frame["module"] == cases.name
        ]
        assert not caller["cut"] and caller["errors"] == {"EBADF": caller["calls"]}
        calls[" ".join(functions)] += caller["calls"]
    assert calls == {"sync_twice callers main": 4, "sync_once callers main": 1}


def test_stacks_add_no_calls(syscalls, strace, cases):
    found = counts(syscalls("--stacks", "--", cases, "mix"))
    assert found == with_unknowns_merged(strace(cases, "mix"))


def test_sctracer_format(bpfsee, cases, tmp_path):
    bpfsee("syscalls", "--format", "sctracer", "-o", tmp_path / "out", "--", cases, "threads")
    lines = [
        tuple(map(int, line.split("\t"))) for line in (tmp_path / "out").read_text().splitlines()
    ]
    assert lines == sorted(lines) and {(59, 1), (60, 4), (110, 10_000), (231, 1)} <= set(lines)


def test_process_matches_the_target_of_a_link(syscalls, cases, tmp_path):
    (tmp_path / "link").symlink_to(cases)
    result = syscalls("--process", cases.name, "--", "sh", "-c", f"{tmp_path}/link threads; true")
    assert counts(result)["getppid"] == 10_000 and counts(result)["execve"] == 1
