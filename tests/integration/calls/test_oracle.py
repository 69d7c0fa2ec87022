"""Debian's programs, against ltrace."""

import shutil
import subprocess

import pytest

from bpfsee.binaries.elf import RelocationKind, open_elf

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.skipif(not shutil.which("ltrace"), reason="ltrace is not installed"),
]


@pytest.mark.parametrize("command", ["sort --parallel=1", "wc", "gzip -k -f", "tac"])
def test_counts_equal_ltraces(profile, tmp_path, command):
    text, table = tmp_path / "text", tmp_path / "table"
    text.write_text("".join(f"{number * 7919 % 101} lines of text\n" for number in range(40)))
    words = [*command.split(), text]
    subprocess.run(["ltrace", "-c", "-o", table, *words], stdout=subprocess.DEVNULL, timeout=60)
    lines = map(str.split, table.read_text().splitlines())
    theirs = {line[4]: int(line[3]) for line in lines if len(line) == 5 and line[3].isdigit()}
    theirs.pop("exit_group", None)  # a system call, which newer versions list
    text.with_suffix(".gz").unlink(missing_ok=True)
    seen = profile("--count-only", "--", *words)

    # ltrace sees only calls that go through a lazy PLT slot, and counts them as they return.
    relocations = open_elf(shutil.which(words[0])).relocations
    visible = {r.symbol for r in relocations if r.kind == RelocationKind.JUMP_SLOT} - {"exit"}
    rows = [row for row in seen.result["functions"] if visible.issuperset(row["names"])]
    assert len(rows) > 10
    assert {tuple(row["names"]): row["calls"] for row in rows} == {
        tuple(row["names"]): sum(theirs.get(name, 0) for name in row["names"]) for row in rows
    }
    assert [name for name in theirs if name not in seen.rows and name not in seen.gaps] == []
