"""Too much, too little room, and bad files: the result is right, or says that it is incomplete."""

import json
import os
import random
import resource
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bpfsee.binaries.elf import open_elf
from bpfsee.binaries.tables import SYMBOL

pytestmark = pytest.mark.kernel

EVERYTHING = ("threads", 256, "processes", 130, "stacks", 500, "deep", 10_000)
ACTS = 256 * 20 + 130 + 500 + 1
WITH_SMALL_TABLES = """
import json, sys
from bpfsee import cli
from bpfsee.engines.probes.kernel import program
sizes, compile_source = json.loads(sys.argv.pop(1)), program.compile_source
def shrunk(*arguments):
    compiled = compile_source(*arguments)
    maps = [each._replace(capacity=sizes.get(each.name, each.capacity)) for each in compiled.maps]
    return compiled._replace(maps=maps)
program.compile_source = shrunk
cli.main()
"""


def acts_in(result):
    """Each of the workload's acts shows once, whatever the command."""
    if result["kind"] == "leaks":
        return result["totals"]["lost"]["blocks"]
    if result["kind"] == "calls":
        return sum(row["calls"] for row in result["functions"] if "atoi" in row["names"])
    return sum(row["calls"] for row in result["syscalls"] if row["name"] == "getppid")


def with_descriptors(count):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


@pytest.mark.parametrize("command", [["calls"], ["syscalls", "--stacks"], ["leaks"]], ids=min)
def test_threads_processes_stacks_and_recursion(result_of, build, command):
    program = build("extremes.c")
    result, _ = result_of(*command, "--", program, *EVERYTHING, preexec_fn=with_descriptors(192))
    assert (acts_in(result), result["complete"], result["exit"]) == (ACTS, True, {"code": 0})


@pytest.mark.parametrize(
    ("command", "sizes"),
    [
        ("calls", {"sites": 2}),
        ("syscalls", {"processes": 1}),
        ("leaks", {"accounts": 1, "nodes": 1}),
    ],
)
def test_a_table_without_an_option_overflows(build, tmp_path, command, sizes):
    words = [json.dumps(sizes), command, "-o", tmp_path / "result.json", "--", build("extremes.c")]
    scene = ["deep", "1", "processes", "4"]
    subprocess.run([sys.executable, "-c", WITH_SMALL_TABLES, *words, *scene], check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert not result["complete"] and result["gaps"] and acts_in(result) < 5


def test_too_few_descriptors_are_refused_before_the_command_runs(bpfsee):
    ran = bpfsee("leaks", "--", "echo", "ran", preexec_fn=with_descriptors(64))
    assert (ran.returncode, ran.stdout) == (125, "") and "ulimit -n" in ran.stderr


def test_more_files_than_descriptors(result_of, build, tmp_path):
    for number in range(50):
        shutil.copy(build("extremes.c"), tmp_path / f"copy{number}")
    script = f"for copy in {tmp_path}/copy*; do $copy deep 0 || exit; done"
    result, _ = result_of("leaks", "--", "sh", "-c", script, preexec_fn=with_descriptors(192))
    assert (result["exit"], result["complete"]) == ({"code": 0}, False)
    assert any("ulimit -n" in gap["advice"] for gap in result["gaps"])


def test_a_crowd_of_static_programs(result_of, build):
    script = 'for each in $(seq 12); do "$0" deep 1 & done; wait'
    result, _ = result_of(
        "calls", "-e", "atoi", "--", "sh", "-c", script, build("extremes.c", "-static")
    )
    assert (acts_in(result), result["complete"]) == (12, True)


def test_a_crowd_of_exits(result_of, build):
    script = 'for each in $(seq 60); do "$0" processes 2 & done; wait'
    result, _ = result_of("leaks", "--", "sh", "-c", script, build("extremes.c"))
    assert (acts_in(result), result["complete"]) == (120, True)


def with_symbols_moved(program, distance):
    content = bytearray(program.read_bytes())
    table = open_elf(str(program))._section_named(".symtab")
    for at in range(table.offset + 8, table.offset + table.size, SYMBOL.itemsize):
        struct.pack_into("<Q", content, at, struct.unpack_from("<Q", content, at)[0] + distance)
    return content


def with_names_overlapping(program):
    content = bytearray(program.read_bytes())
    names = open_elf(str(program))._section_named(".strtab")
    content[names.offset : names.offset + names.size - 1] = b"x" * (names.size - 1)
    return content


@pytest.mark.parametrize("command", ["calls", "leaks"])
def test_damaged_programs_run_unharmed_beside_a_sound_one(result_of, build, tmp_path, command):
    static = build("extremes.c", "-static")
    sections = open_elf(str(static))._section_named
    damaged = [
        with_symbols_moved(static, 1),
        with_symbols_moved(static, 2),
        with_names_overlapping(static),
        static.read_bytes()[: sections(".symtab").offset + 1000],
    ]
    for number, content in enumerate(damaged):
        (tmp_path / f"damaged{number}").write_bytes(content)
        (tmp_path / f"damaged{number}").chmod(0o755)
    script = f'for each in {tmp_path}/damaged*; do $each deep 1 || exit; done; "$0" stacks 7'
    result, _ = result_of(command, "--", "sh", "-c", script, build("extremes.c"))
    assert (result["exit"], result["complete"]) == ({"code": 0}, False)
    assert acts_in(result) >= 7
    assert any("damaged2" in gap["cause"] for gap in result["gaps"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("BPFSEE_FUZZ_RUNS", "3"))))
def test_a_signal_at_any_moment(build, tmp_path, seed):
    rng = random.Random(seed)
    number = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)[seed % 3]
    command = [sys.executable, "-m", "bpfsee", rng.choice(["calls", "syscalls", "leaks"])]
    report = tmp_path / "result.json"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
        launched = ["--", build("extremes.c"), "stacks", "3000"]
        target = rng.choice([launched, ["-p", str(service.pid), "-d", "0.2"]])
        tracer = subprocess.Popen([*command, "-o", report, *target], stderr=subprocess.PIPE)
        while "_ctypes" not in Path(f"/proc/{tracer.pid}/maps").read_text():  # Python is starting
            assert tracer.poll() is None
        time.sleep(rng.uniform(0, 1) ** 2)
        tracer.send_signal(number)
        _, errors = tracer.communicate(timeout=100)
        assert service.communicate(b"alive") == (b"alive", None) and service.returncode == 0
    assert tracer.returncode in (0, -number)
    assert b"internal error" not in errors and b"Traceback" not in errors
    assert [json.loads(each.read_text())["schema"] for each in tmp_path.iterdir()] in ([], [1])
