"""Files from real runs, in schema 1. They must stay readable, so never regenerate them."""

import dataclasses
import json
import re
from pathlib import Path

import pytest

from bpfsee.reporters.formats import render
from bpfsee.results.codec import decode, encode
from bpfsee.results.kinds import KINDS

SAVED = Path(__file__).parent / "saved"
VERDICTS = {
    "calls": "313 calls to 8 functions",
    "syscalls": "5 system calls, 1 failed",
    "leaks": "Leaked 63 bytes in 6 blocks",
    "heap": "52.3 MiB resident",
    "fault": "Injected 1 short write with seed 42",
    "hunt": "5 findings",
}


def saved(kind):
    return (SAVED / f"{kind}.json").read_bytes()


def holds(new, old):
    """Later versions may add fields, but lose and change none."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("kind", KINDS)
def test_report_gives_the_verdict(bpfsee, kind):
    shown = bpfsee("report", SAVED / f"{kind}.json")
    assert (shown.returncode, shown.stderr) == (0, "")
    assert shown.stdout.startswith(VERDICTS[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_no_field_is_lost_and_every_format_renders(kind):
    result = decode(saved(kind))
    assert holds(json.loads(encode(result)), json.loads(saved(kind)))
    assert all(render(result, format) for format in KINDS[kind].formats)


def test_leakcount_agrees_with_the_totals():
    *blocks, total = render(decode(saved("leaks")), "leakcount").decode().splitlines()
    assert total == "TOTAL\t7\t4159"
    assert sorted(int(line.split("\t")[1]) for line in blocks) == [4, 5, 6, 16, 16, 16, 4096]


def field_names(value):
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield field.name
            yield from field_names(getattr(value, field.name))
    elif isinstance(value, list):
        for item in value:
            yield from field_names(item)


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_is_documented(kind):
    page = (Path(__file__).parents[3] / "docs" / "schema.md").read_text()
    assert set(field_names(decode(saved(kind)))) <= set(re.findall(r"`(\w+)`", page))


def test_report_reads_stdin_and_refuses_what_does_not_fit(bpfsee, tmp_path):
    text = saved("leaks").decode()
    assert bpfsee("report", "-", "--format", "folded", input=text).stdout.startswith("main;load;")
    for options in (["--format", "sctracer"], ["--sort", "errors"], ["-o", ""]):
        assert bpfsee("report", "-", *options, input=text).returncode == 2
    cut = bpfsee("report", "-", "-o", tmp_path / "a.html", input=text[:500])
    assert (cut.returncode, "stdin is cut off" in cut.stderr) == (125, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.kernel
def test_a_real_runs_intervals_are_lines_that_report_reads(bpfsee, tmp_path):
    assert (
        bpfsee("syscalls", "-i", "0.05", "-o", tmp_path / "a", "--", "sleep", "1").returncode == 0
    )
    *updates, last = map(json.loads, (tmp_path / "a").read_text().splitlines())
    assert updates and last["exit"] == {"code": 0}
    assert json.loads(bpfsee("report", tmp_path / "a", "--format", "json").stdout) == last
