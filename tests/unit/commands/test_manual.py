"""The man pages of the Debian package."""

import runpy
import subprocess
from pathlib import Path

from bpfsee.cli import SUBCOMMANDS

MANUAL = Path(__file__).parents[3] / "scripts/manual.py"


def test_every_command_has_a_page_that_man_shows_without_warnings(tmp_path):
    runpy.run_path(str(MANUAL))["write_pages"](tmp_path)
    shown = {}
    for page in tmp_path.iterdir():
        ran = subprocess.run(["man", "--warnings", "-l", page], capture_output=True, text=True)
        assert (ran.returncode, ran.stderr) == (0, "")
        shown[page.stem] = ran.stdout
    assert set(shown) == {"bpfsee", *(f"bpfsee-{name}" for name in SUBCOMMANDS)}
    assert "-o, --output FILE" in shown["bpfsee-leaks"]
    assert "bpfsee calls -e 'str*'" in shown["bpfsee-calls"]
