"""Nothing is called clean that wasn't checked."""

import os
import shutil

import pytest

pytestmark = [pytest.mark.kernel, pytest.mark.engines("probes", "preload")]

GATE = ("--error-exitcode", 9)


@pytest.fixture
def python(leaks, build):
    """Runs a function of an extension on a hundred strings."""
    extension = build("leaks_extension.c", "-shared", "-fPIC", "-O0")

    def run(function, *options, flags="-S", **keywords):
        script = f"import ctypes\nwork = ctypes.PyDLL('{extension}').{function}\n"
        script += "for n in range(100): work(ctypes.py_object('x' * (n + 2)))"
        return leaks(*GATE, *options, "/usr/bin/python3", flags, "-c", script, **keywords)

    return run


@pytest.mark.parametrize(
    ("function", "status"),
    [("clean", 0), ("lose_new_object", 9), ("lose_list", 9), ("keep_argument", 9)],
)
def test_pythons_pool_hides_no_object(python, function, status):
    result = python(function)
    assert (result.process.returncode, result["complete"]) == (status, True)
    assert "PYTHONMALLOC=malloc" in result["notes"][0]


def test_a_pool_that_stays_on_is_a_gap(python):
    own_choice = os.environ | {"PYTHONMALLOC": "pymalloc"}
    for result in (python("clean", env=own_choice), python("clean", flags="-SE")):
        assert result.process.returncode == 9
        assert "Python's pool" in result.gap_text
    kept = python("clean", "--keep-pools")
    assert (kept.process.returncode, "Python's pool" in kept.gap_text) == (0, True)


@pytest.mark.parametrize("command", ["leaks", "calls", "syscalls"])
def test_a_filter_that_matches_nothing_is_an_error(bpfsee, command):
    process = bpfsee(command, "--process", "leek", "sh", "-c", "/bin/true; :")
    headline, *_, error = process.stderr.splitlines()
    assert (process.returncode, headline.endswith("no process matched --process leek")) == (2, True)
    assert error == "bpfsee: no process matched --process leek. These ran: dash, sh, true."


def test_a_toolchain_is_excused_wherever_it_is_installed(leaks, scenes, tmp_path):
    for folder in ("tools/bin", "project/build/bin"):
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(scenes, tmp_path / folder / "rustc")
    for folder, status in (("../tools/bin", 0), ("build/bin", 9)):
        script = f"{folder}/rustc hundred; {scenes}; :"
        result = leaks(*GATE, "sh", "-c", script, cwd=tmp_path / "project")
        assert (result.process.returncode, result.sizes("lost")[64]) == (status, 100)
