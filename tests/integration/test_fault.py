"""`bpfsee fault`, on workloads that print what their calls returned."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from bpfsee.faults import catalog
from bpfsee.faults.plan import FaultPlan, parse_failure
from bpfsee.faults.run import run_fault
from bpfsee.native.build import FAULT_LIBRARY
from bpfsee.native.paths import built_path
from bpfsee.processes.launch import Launch
from bpfsee.processes.selection import ProcessFilter

WORKLOADS = Path(__file__).parents[1] / "workloads" / "faults"
FORTIFIED = ("-O2", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64")
VECTORS = {"readv", "preadv", "preadv2", "recvmsg", "writev", "pwritev", "pwritev2", "sendmsg"}
READS = {"read", "pread", "readv", "preadv", "preadv2", "recv", "recvfrom", "recvmsg"}
COPIES = {"sendfile", "splice", "copy_file_range"}
JEMALLOC = "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2"


def table(output):
    return dict(line.split(" ", 1) for line in output.splitlines())


def run(*argv, cwd=None, env=None, processes=None, wait_all=False, **plan):
    """The result, and the program's lines as a dictionary."""
    with tempfile.TemporaryFile("w+") as out:
        argv = tuple(map(str, argv))
        launch = Launch(argv, env=env or {}, stdout=out.fileno(), cwd=cwd, foreground=False)
        result = run_fault(launch, FaultPlan(**plan), processes=processes, wait_all=wait_all)
        out.seek(0)
        return result, table(out.read())


def rules(*texts):
    return tuple(rule for text in texts for rule in parse_failure(text))


def having(lines, value):
    return {name for name, seen in lines.items() if seen == value}


def row(result, name):
    return next(each for each in result.functions if each.name == name)


@pytest.fixture
def transfers(build):
    return build("faults/transfers.c")


@pytest.fixture
def family(build):
    return build("faults/family.c")


@pytest.fixture
def fail(build, tmp_path):
    (tmp_path / "sub").mkdir()

    def fail(*texts, **plan):
        result, lines = run(build("faults/failures.c"), cwd=tmp_path, rules=rules(*texts), **plan)
        assert result.exit.code == 0
        return {name: errno for name, errno in lines.items() if errno != "ok"}

    return fail


@pytest.mark.parametrize("flags", [(), FORTIFIED])
def test_seed_0_cuts_every_function_to_one_byte(build, flags):
    result, lines = run(build("faults/transfers.c", *flags), "functions", seed=0)
    assert result.exit.code == 0
    assert set(lines.values()) == {"1"} and len(lines) == 19
    assert {each.name for each in result.functions} == set(catalog.TRANSFERS)
    assert result.injected == 19


def test_the_fortify_check_sees_the_size_that_was_asked_for(build):
    result, _ = run(build("faults/transfers.c", *FORTIFIED), "overflow", seed=0)
    assert result.exit.signal == signal.SIGABRT


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_cut_is_shorter_and_never_empty(transfers, seed):
    _, lines = run(transfers, "functions", seed=seed)
    assert all(0 < int(size) < 100 for size in lines.values())


@pytest.mark.parametrize(
    ("choice", "variable"), [("reads", "NOREAD"), ("writes", "NOWRITE"), ("vectors", "NOV")]
)
def test_functions_can_be_left_out(transfers, choice, variable):
    _, lines = run(transfers, "functions", seed=0, **{choice: False})
    whole = {"reads": READS | COPIES, "writes": set(lines) - READS, "vectors": VECTORS}[choice]
    assert having(lines, "100") == whole
    for value, expected in (("2", whole), ("0", set())):
        by_hand = preloaded(transfers, "functions", **{variable: value})
        assert having(by_hand, "100") == expected


def preloaded(*argv, **variables):
    env = {f"LIBSHORTRECV_{name}": value for name, value in {"SEED": "0", **variables}.items()}
    env["LD_PRELOAD"] = str(built_path(FAULT_LIBRARY))
    return table(subprocess.check_output(argv, env=env, text=True))


def test_by_hand_it_repeats_and_cuts_small_pipe_writes(bpfsee, transfers):
    assert bpfsee("fault", "--shim-path").stdout == f"{built_path(FAULT_LIBRARY)}\n"
    assert preloaded(transfers, "reuse")["small-pipe-write"] == "1"
    runs = [preloaded(transfers, "functions", SEED=seed) for seed in "778"]
    assert runs[0] == runs[1] != runs[2]


def test_what_linux_promises_stays_whole(transfers):
    result, lines = run(transfers, "promises", seed=0)
    assert result.exit.code == 0
    assert len(lines) >= 21 and having(lines, "0") == set()
    assert row(result, "read").left_whole["event-fd"] == 5
    assert row(result, "write").left_whole == {
        "edge-triggered": 1,
        "atomic-write": 3,
        "pipe-size": 1,
    }


def test_all_fds_breaks_the_promises(transfers):
    _, lines = run(transfers, "promises", seed=0, all_fds=True)
    assert having(lines, "1") == set()


def test_a_reused_descriptor_is_examined_again(transfers):
    _, lines = run(transfers, "reuse", seed=0)
    assert having(lines, "1") == {"file", "large-pipe-write", "pipe-read"}
    assert (lines["small-pipe-write"], lines["nothing"]) == ("100", "0")


def test_sizes_favour_small_values_and_the_log_lists_them(result_of, transfers, tmp_path):
    log = tmp_path / "log"
    options = ("--seed", 3, "--rate", "50%", "--log", log)
    result, process = result_of("fault", *options, "--", transfers, "sizes", 2000)
    cuts = [int(size) for size in re.findall(r"\d+", process.stdout) if size != "8192"]
    assert 900 < len(cuts) < 1100
    assert sorted(cuts)[len(cuts) // 2] < 32 < 2000 < max(cuts)
    assert [int(size) for size in re.findall(r"cut 8192 -> (\d+)", log.read_text())] == cuts
    assert result["seed"] == 3
    assert [(f["calls"], f["injected"]) for f in result["functions"]] == [(2000, len(cuts))]


def test_an_unfaulted_call_makes_no_extra_syscall(bpfsee, transfers, tmp_path):
    def syscalls(calls):
        trace = tmp_path / "trace"
        strace = ("strace", "-o", trace, "-e", "trace=!pread64,write")
        bpfsee(
            "fault",
            "--rate",
            0,
            "--fail",
            "pread:nth=9999",
            "--short",
            "--path",
            "*",
            "--",
            *strace,
            transfers,
            "sizes",
            calls,
        )
        return len(trace.read_text().splitlines())

    assert syscalls(10) == syscalls(1000)


def test_a_seed_repeats_every_thread_and_child(family):
    first, again, other = (run(family, "everyone", seed=seed) for seed in (5, 5, 6))
    assert first[1] == again[1]
    assert len(first[1]) == len(set(first[1].values())) == 13
    assert not set(first[1].values()) & set(other[1].values())
    assert not any("1000," in sizes for sizes in first[1].values())
    assert row(first[0], "pread").injected == 13 * 12
    assert first[0].gaps == []


def test_the_printed_command_repeats_the_run(bpfsee, family):
    first = bpfsee("fault", "--rate", 0.7, "--", family, "report", "it's")
    line = first.stderr.partition("To repeat this run\n")[2].splitlines()[0]
    assert bpfsee(*shlex.split(line)[1:]).stdout == first.stdout


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
def test_the_summary_survives_a_crash(result_of, family, tmp_path, number):
    result, process = result_of("fault", "--", family, "crash", int(number), cwd=tmp_path)
    assert process.returncode == -number
    assert result["exit"] == {"signal": number}
    assert result["functions"][0]["injected"] == 12


@pytest.mark.parametrize("preload", ["", JEMALLOC])
def test_signals_threads_and_forks_at_once(family, preload):
    if preload and not os.path.exists(preload):
        pytest.skip("jemalloc is not installed")
    argv = (
        "sh",
        "-c",
        f"{family} storm | sed 's/$/ 1/'; echo maps $(grep -c jemalloc /proc/$$/maps)",
    )
    quirks = ("junk-memory", "moving-realloc", "memcpy-overlap")
    result, lines = run(*argv, env={"LD_PRELOAD": preload}, short=True, quirks=quirks)
    assert lines["calm"] == "1" and (lines["maps"] != "0") == bool(preload)
    assert row(result, "pread").injected > 60000


def test_a_constructor_that_runs_before_the_shims_is_faulted(build):
    library = build("faults/family.c", "-shared", "-fPIC")
    _, lines = run("true", env={"LD_PRELOAD": str(library), "REPORT_EARLY": "1"}, seed=0)
    assert lines == {"constructor": "1," * 12}


def test_an_asan_build_runs(build):
    program = build("faults/family.c", "-fsanitize=address")
    assert run(program, "report", "asan", seed=0)[1] == {"asan": "1," * 12}


def test_a_daemon_is_named_or_waited_for(family):
    result, lines = run(family, "daemon", 300, seed=0, wait_all=True)
    assert lines == {"daemon": "1," * 12} and result.complete
    result, _ = run(family, "daemon", 1000, seed=0)
    assert "outlived" in result.gaps[0].cause and not result.complete


def test_processes_are_chosen_by_executable(family, transfers):
    script = f"{family} report family; {transfers} sizes 1"
    for processes in (ProcessFilter(["fam?l[x-z]"]), ProcessFilter([], ["/*/transfers"])):
        _, lines = run("sh", "-c", script, seed=0, processes=processes)
        assert lines == {"family": "1," * 12, "pread": "8192"}


@pytest.mark.parametrize("command", ["fault", "hunt"])
def test_a_filter_that_matches_nothing_is_an_error_that_lists_what_ran(bpfsee, command):
    process = bpfsee(command, "--process", "leek", "--", "sh", "-c", "cat /dev/null; true")
    assert process.returncode == 2 and "These ran: cat, dash, sh." in process.stderr


def test_a_process_goes_by_its_links_name_too(family, tmp_path):
    (tmp_path / "alias").symlink_to(family)
    script = f"{family} report plain; {tmp_path}/alias report link"
    _, lines = run("sh", "-c", script, seed=0, processes=ProcessFilter(["alias"]))
    assert lines == {"plain": "1000," * 12, "link": "1," * 12}


def test_a_32_bit_child_runs_as_ever_and_is_named(bpfsee, build):
    child = build("faults/planted.c", "-m32", "-idirafter", "/usr/include/x86_64-linux-gnu")
    process = bpfsee("fault", "--", "sh", "-c", f"{child} full-disk abc")
    assert (process.returncode, process.stdout) == (0, "3\n")
    assert "32-bit" in process.stderr and "LD_PRELOAD" not in process.stderr


def test_a_setuid_program_is_refused(bpfsee, transfers, public_dir):
    if os.geteuid() != 0 or os.statvfs(public_dir).f_flag & os.ST_NOSUID:
        pytest.skip("making a setuid program needs root")
    program = shutil.copy(transfers, public_dir / "setuid")
    os.chown(program, 65534, 65534)
    os.chmod(program, 0o4755)
    process = bpfsee("fault", "--", program, "sizes", 1)
    assert process.returncode == 125 and "is setuid" in process.stderr


def test_it_says_when_nothing_was_injected(bpfsee, result_of):
    result, process = result_of("fault", "--", "true")
    assert "Nothing was injected" in process.stderr and f"seed {result['seed']}" in process.stderr
    process = bpfsee("fault", "--", "sh", "-c", "exit 3")
    assert process.returncode == 3 and process.stderr.startswith("Nothing was injected")


@pytest.mark.parametrize(
    ("rule", "failures"),
    [
        ("realloc", {"realloc": "ENOMEM", "reallocarray": "ENOMEM"}),
        ("malloc:nth=1", {"malloc": "ENOMEM"}),
        ("open", {"open": "EACCES", "openat": "EACCES"}),
        ("openat:emfile:nth=2", {"openat": "EMFILE"}),
        ("write", dict.fromkeys(("write", "fflush", "fclose"), "ENOSPC")),
        ("write:4:nth=1", {"write": "EINTR"}),
        ("fork", {"fork": "EAGAIN", "vfork": "EAGAIN"}),
        ("fopen", {"fopen": "EACCES", "freopen": "EACCES"}),
        ("execve", {"exec": "EACCES"}),
        ("close:rate=0", {}),
    ],
)
def test_a_rule_fails_its_calls_and_no_others(fail, rule, failures):
    assert fail(rule) == failures


def test_every_function_fails_with_its_default_errno(fail):
    names = "pread fsync close rename connect accept fwrite fflush fread fclose aligned_alloc"
    names += " memalign valloc posix_memalign pthread_create posix_spawn ftruncate fallocate"
    names += " mmap stat lseek unlink mkdir getdents pipe dup poll epoll_wait nanosleep"
    defaults = {function.name: function.errno for function in catalog.FUNCTIONS}
    assert fail(*names.split()) == {name: defaults[name] for name in names.split()}
    assert fail("alloc").keys() >= {"malloc", "calloc", "fopen"}


@pytest.mark.parametrize(("rule", "kept"), [("fflush", "more"), ("fclose", "data")])
def test_a_failed_flush_loses_the_buffer(fail, tmp_path, rule, kept):
    fail(rule)
    assert (tmp_path / "d.txt").read_text() == kept


def test_path_aims_at_names_and_descriptors(fail, tmp_path):
    faults = ("open", "write", "rename", "fopen")
    assert fail(*faults, paths=("*.db",)).keys() == {"openat"}
    assert fail(*faults, paths=(f"{tmp_path}/b.db",)).keys() == {"openat"}
    assert fail(*faults, paths=("a.txt",)).keys() == {"open", "write", "rename"}
    assert fail(*faults, paths=(f"{tmp_path}/[cd].*",)).keys() == {"rename", "fopen"}


def test_short_io_is_off_beside_other_faults_unless_asked_for(bpfsee, transfers):
    argv = ("--seed", 0, "--fail", "fsync", "--", transfers, "sizes", 1)
    assert bpfsee("fault", *argv).stdout == "pread 8192\n"
    assert bpfsee("fault", "--short", *argv).stdout == "pread 1\n"


def test_a_full_stdout_reaches_printf(bpfsee):
    process = bpfsee("fault", "--stdout-full", "--", "printf", "x", env={"PATH": os.defpath})
    assert process.returncode == 1 and "No space left on device" in process.stderr
    assert "Nothing was injected" not in process.stderr


@pytest.fixture
def quirks(build):
    return build("faults/quirks.c", "-fno-builtin", "-lm")


def test_without_quirks_the_workload_sees_none(quirks):
    _, lines = run(quirks)
    assert (lines["fresh-zeros"], lines["moved"], lines["pow-ulps"]) == ("200000", "0", "0")
    assert (lines["sorted"], lines["rand-highest"]) == ("111213212230", "0")


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_quirks_surprise_within_the_rules(quirks, seed):
    result, lines = run(quirks, seed=seed, quirks=tuple(catalog.QUIRKS))
    seen = {name: int(value) for name, value in lines.items()}
    assert result.exit.code == 0
    assert (seen["fresh-zeros"], seen["grown-zeros"], seen["calloc-zeros"]) == (0, 0, 100)
    assert seen["moved"] == seen["kept"] == seen["pow-ulps"] == seen["exact"] == 1
    assert seen["fixed"] == seen["sincos-bent"] == 1
    assert seen["erand48-lowest"] > 2 and seen["timespec-coarse"] == 40
    assert lines["sorted"] in ("121311222130", "131112222130")
    assert seen["rand-lowest"] > 10 and seen["rand-highest"] > 10
    assert seen["backwards"] == seen["short-sleeps"] == 0
    assert seen["stalls"] and seen["wall-backwards"] and seen["longest-ms"] >= 8


def test_an_overlapping_memcpy_aborts_with_its_stack(result_of, quirks, tmp_path):
    result, process = result_of("fault", "--quirk", "memcpy", "--", quirks, "x", cwd=tmp_path)
    assert process.returncode == -signal.SIGABRT
    frame = result["injections"][0]["stack"][0]
    assert "OVERLAP" in (WORKLOADS / "quirks.c").read_text().splitlines()[frame["line"] - 1]


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (("--fail", "printf"), 2, "--stdout-full"),
        (("--fail", "read:ENOPE"), 2, "'ENOPE'"),
        (("--fail", "read:nth=0"), 2, "nth='0'"),
        (("--fail", "read", "--rate", "0.5"), 2, "--short"),
        (("--rate", "nan"), 2, "'nan'"),
        (("--quirk", "gravity"), 2, "junk-memory"),
        (("--log", "/no/such/log"), 125, "the log"),
        (("--stdin", "/no/such/input"), 125, "/no/such/input"),
    ],
)
def test_bad_options_are_refused_before_the_command_runs(bpfsee, options, status, cause):
    process = bpfsee("fault", *options, "--", "echo", "ran")
    assert (process.returncode, process.stdout) == (status, "")
    assert cause in process.stderr
