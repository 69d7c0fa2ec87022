"""Only arch/ knows a CPU, and one that has no folder there gets a clear refusal."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from bpfsee import arch

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests/unit/results/saved/leaks.json"
ON_RISCV = """
import os, sys
real = os.uname()
os.uname = lambda: os.uname_result((*real[:4], "riscv64"))
sys.modules["iced_x86"] = None
import bpfsee.api, bpfsee.__main__
bpfsee.__main__.main()
"""


def on_riscv(*arguments):
    command = [sys.executable, "-c", ON_RISCV, *arguments]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize("subcommand", ["calls", "leaks", "syscalls", "fault", "hunt"])
def test_another_cpu_is_refused_by_name(subcommand):
    ran = on_riscv(subcommand, "--", "true")
    assert ran.returncode == 125
    assert "this one is riscv64" in ran.stderr.splitlines()[-1]


def test_a_saved_result_is_reported_on_another_cpu():
    ran = on_riscv("report", SAVED)
    assert (ran.stdout[:6], ran.stderr) == ("Leaked", "")


def test_nothing_else_names_a_cpu_or_its_registers():
    telltale = re.compile(
        r"arch[./](?:x86|aarch)|iced_x86|ld-linux-x86|\b(?:ctx|regs)->(?:[a-d]x|[sd]i|[sbi]p|r\d+|orig_ax)\b"
        r"|%r[a-ds][xpi]\b|#define (?:SYS|NR)_[A-Z_]+ \d"
    )
    folders = {"bpfsee": "*.py", "bpf": "*.[chS]", "shim": "*.[chS]"}
    paths = [path for name, kind in folders.items() for path in (ROOT / name).rglob(kind)]
    outside = [
        path.relative_to(ROOT) for path in paths if "arch" not in path.relative_to(ROOT).parts
    ]
    assert [str(path) for path in outside if telltale.search((ROOT / path).read_text())] == []


def test_every_module_in_the_table_is_there():
    assert all(getattr(arch, name).__doc__ for name in arch.MODULES)
