"""The recipes of docs/ci.md, run just as they are written there, by a user without privileges."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from conftest import WORKLOADS
from junitparser import JUnitXml

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/ci.md").read_text()
RECIPES = dict(re.findall(r"^### (.*)\n[^#]*?```sh\n([^`]*)```", PAGE, re.MULTILINE))
NOBODY = 65534
# What each recipe takes as built, the status of its gate, and the file with its bug.
CASES = {
    "CTest": ("", 9, "src/greet.c"),
    "Meson": ("", 9, "src/greet.c"),
    "cargo": ("", 9, "src/lib.rs"),
    "pytest": ("gcc -g -shared -fPIC -o libgreet.so src/greet.c", 9, "src/greet.c"),
    "A server": ("gcc -g -o server src/server.c", 1, "src/server.c"),
}
SLOW = ("Meson", "pytest")  # These run Python, so they are not run again without the bug.


@pytest.fixture(scope="module")
def as_nobody(public_dir):
    """A command prefix. The checkout and Rust may lie in root's home, so they are mounted anew."""
    if os.geteuid() != 0:
        pytest.skip("becoming another user needs root")
    home = Path(tempfile.mkdtemp(dir=public_dir))
    for name in ("checkout", "rust"):
        (home / name).mkdir()
    os.chown(home, NOBODY, NOBODY)
    rust = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    mounts = 'mount --bind "$1" "$0/checkout"; mount --bind "$2" "$0/rust"; shift 2; exec "$@"'
    path = f"{home}/checkout/scripts:{home}/checkout/.venv/bin:{home}/rust/bin:/usr/bin"
    return [
        *("unshare", "-m", "sh", "-ec", mounts, home, ROOT, rust),
        *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--no-new-privs"),
        *("env", "-i", f"PATH={path}", f"HOME={home}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"),
    ]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_names_the_line_of_the_bug_and_nothing_else(name, as_nobody, public_dir):
    preparation, status, file = CASES[name]
    project = Path(tempfile.mkdtemp(dir=public_dir))
    shutil.copytree(WORKLOADS / "project", project, dirs_exist_ok=True)
    os.chown(project, NOBODY, NOBODY)

    def run(script, *variables):
        command = [*as_nobody, *variables, "bash", "-ec", script]
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        ran = subprocess.run(command, cwd=project, **pipes)
        return ran.returncode, ran.stderr

    buggy, said = run(f"{preparation}\n{RECIPES[name]}", "BUGGY=1")
    lines = (project / file).read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "the culprit" in text)
    assert (buggy, f"({file}:{line})" in said.splitlines()[-1]) == (status, True), said
    assert JUnitXml.fromfile(str(next(project.glob("*.xml")))).failures
    (log,) = json.loads(next(project.glob("*.sarif")).read_text())["runs"]
    errors = [each for each in log["results"] if each["level"] == "error"]
    places = [each["locations"][0]["physicalLocation"] for each in errors]
    assert {(p["artifactLocation"]["uri"], p["region"]["startLine"]) for p in places} == {
        (file, line)
    }
    assert log["invocations"][0]["executionSuccessful"]
    if name not in SLOW:
        assert run(RECIPES[name].splitlines()[-1])[0] == 0


def test_both_ci_systems_run_the_ctest_recipe():
    jobs = re.findall(r"```yaml\n([^`]*)```", PAGE)
    assert [all(line in job for line in RECIPES["CTest"].splitlines()) for job in jobs] == [
        True
    ] * 2
