"""The formats for other tools, read back by those tools."""

import csv
import io
import re
import shutil
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families
from unit.results import made_up

from bpfsee.quoting import shell_line
from bpfsee.reporters import prometheus
from bpfsee.reporters.document import View
from bpfsee.reporters.formats import render
from bpfsee.results.codec import encode
from bpfsee.results.kinds import KINDS
from bpfsee.results.syscalls import DescriptorRow, SyscallsResult

TRACING = [made_up.calls, made_up.syscalls, made_up.leaks]
EVERY_TEXT_FORMAT = [
    (make, format)
    for make in made_up.KINDS
    for format in KINDS[make().kind].formats
    if format != "pprof"
]


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def allocated_by_new(name):
    frames = made_up.stack("malloc", "operator new(unsigned long)", "load", name)
    return made_up.leaks_of([made_up.leak("lost", 1, 8, frames)])


def samples(text):
    families = text_string_to_metric_families(text.decode())
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize(("make", "format"), EVERY_TEXT_FORMAT)
def test_hostile_names_stay_text(make, format):
    text = render(make(made_up.HOSTILE), format, View(show=("all",))).decode()
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)
    assert text.count("\n") == render(make("plain"), format, View(show=("all",))).count(b"\n")
    if format == "html":
        assert "<img" not in text


@pytest.mark.parametrize("make", made_up.KINDS)
def test_csv_has_no_formula_and_no_ragged_row(make):
    header, *rows = csv.reader(io.StringIO(render(make(made_up.HOSTILE), "csv").decode()))
    assert {len(row) for row in rows} == {len(header)}
    assert any("cmd|" in cell for row in rows for cell in row)
    assert not any(cell.startswith("=") for row in rows for cell in row)


def test_csv_holds_every_row_in_exact_units():
    rows = list(csv.DictReader(io.StringIO(render(made_up.calls(), "csv", View(top=1)).decode())))
    assert [(row["function"], row["calls"], row["total_ns"]) for row in rows][:2] == [
        ("memcpy/memmove", "1000000", ""),
        ("qsort", "2", "5000000"),
    ]


def test_leakcount_has_a_line_for_every_block():
    result = made_up.leaks_of([made_up.leak("lost", 100, 64, ())])
    assert render(result, "leakcount") == b"LEAK\t64\n" * 100 + b"TOTAL\t100\t6400\n"


def test_sctracer_adds_processes_up_by_number():
    assert render(made_up.syscalls(), "sctracer") == b"0\t4\n1\t111\n257\t9\n"


def test_folded_stacks_add_up_to_the_result():
    assert render(made_up.syscalls("a;b"), "folded").decode().splitlines() == [
        "a:b;main;a:b;flush;write 90",
        "a:b;openat 9",
        "a:b;write 10",
        "sh;read 4",
        "sh;write 11",
    ]
    for view, total in [(View(), 1256), (View(sort="blocks"), 8), (View(show=("all",)), 5376)]:
        lines = render(made_up.leaks(), "folded", view).splitlines()
        assert sum(int(line.split()[-1]) for line in lines) == total


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (made_up.calls, [], r"1000000 .* memcpy/memmove"),
        (made_up.calls, ["-sample_index=time", "-unit=us"], r"5000us .* qsort"),
        (made_up.syscalls, [], r"\n +111 .* write"),
        (made_up.leaks, ["-unit=B", "-lines"], r"1000B .* load src/app.c:10"),
        (made_up.leaks, ["-inuse_space", "-tagfocus=state=reachable", "-unit=B"], r"for 4096B"),
        (made_up.leaks, ["-alloc_objects"], r"of 1200 total"),
        (allocated_by_new, ["-unit=B"], r"8B +100% +100% +8B +100% +load"),
    ],
)
def test_go_pprof_reads_the_profile(make, options, expected, tmp_path):
    profile = tmp_path / "run.pprof"
    profile.write_bytes(render(make(made_up.HOSTILE), "pprof"))
    command = [tool("go"), "tool", "pprof", "-top", *options, profile]
    text = subprocess.check_output(command, text=True)
    assert re.search(expected, text), text
    assert "\x1b" not in text


@pytest.mark.parametrize("make", TRACING)
def test_promtool_accepts_the_metrics(make):
    text = render(make(made_up.HOSTILE), "prometheus")
    checked = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=text, capture_output=True
    )
    assert (checked.returncode, checked.stderr) == (0, b"")


def test_metrics_have_the_figures_and_not_the_arguments():
    found = samples(render(made_up.syscalls("secret"), "prometheus"))
    assert {sample.labels["target"] for sample in found} == {"app"}

    def total(name, **labels):
        return sum(s.value for s in found if s.name == name and labels.items() <= s.labels.items())

    assert total("bpfsee_syscalls_total", syscall="write") == 111
    assert total("bpfsee_syscall_errors_total", errno="ENOENT") == 2
    assert total("bpfsee_syscall_seconds_total", syscall="read") == 1.5
    assert total("bpfsee_syscall_duration_seconds_bucket", le="4.096e-06") == 95


def test_labels_stay_bounded_and_counters_only_rise():
    exporter, before = prometheus.Exporter(), {}
    for files in (30, 300, 3000):
        rows = [DescriptorRow(name=f"/data/{i}", calls=i + 1) for i in range(files)]
        found = samples(exporter.render(SyscallsResult(descriptors=rows)))
        now = {s.labels["descriptor"]: s.value for s in found if "descriptor_calls" in s.name}
        assert len(now) <= prometheus.DEFAULT_LABEL_LIMIT + 1
        assert sum(now.values()) == sum(row.calls for row in rows)
        assert all(now[name] >= value for name, value in before.items())
        before = now


def test_a_table_loads_no_other_format_and_no_tracer(tmp_path):
    (tmp_path / "run.json").write_bytes(encode(made_up.leaks()))
    command = [sys.executable, "-X", "importtime", "-m", "bpfsee", "report", tmp_path / "run.json"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "tabulate" in imports
    assert not re.search(r"\b(bcc|numpy|pyroute2|protobuf|prometheus_client)\b", imports)


@pytest.mark.parametrize("program", ["/opt/app", "/my files/app", "/my\tfiles/app"])
def test_the_target_label_is_the_programs_name(program):
    result = SyscallsResult(target=shell_line([program, "a/b c"]))
    assert {sample.labels["target"] for sample in samples(render(result, "prometheus"))} == {"app"}


def test_a_plain_table_loads_no_wcwidth_and_leaves_tabulate_whole_for_others():
    script = """if True:
        import sys
        from bpfsee.reporters.columns import line_up
        assert line_up([["1 µs", "a"], ["2", "b"]], ["right", "left"]) == ["1 µs  a", "   2  b"]
        assert "wcwidth" not in sys.modules
        assert line_up([["日本", "a"], ["2", "b"]], ["right", "left"]) == ["日本  a", "   2  b"]
        import tabulate
        assert tabulate.WIDE_CHARS_MODE
    """
    subprocess.run([sys.executable, "-c", script], check=True)
