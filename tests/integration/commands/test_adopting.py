"""`--format suppressions` lets an old project pass the gate, until a new leak comes."""

import subprocess

import pytest


@pytest.mark.kernel
@pytest.mark.parametrize("from_saved", [False, True])
def test_generated_rules_hide_what_was_found_and_no_more(bpfsee, build, tmp_path, from_saved):
    program, rules = build("known_leaks", "-O0"), tmp_path / "known.supp"
    gate = ("leaks", "--error-exitcode", 9)
    found = bpfsee(*gate, "-o", rules, "-o", tmp_path / "a.json", "--", program)
    assert (found.returncode, "bpfsee: Leaked 70 bytes in 3 blocks" in found.stderr) == (9, True)
    if from_saved:
        bpfsee("report", tmp_path / "a.json", "-o", rules, check=True)
    else:
        valgrind = ["valgrind", "-q", "--leak-check=full", "--num-callers=99", "--error-exitcode=9"]
        subprocess.run([*valgrind, f"--suppressions={rules}", program], check=True)
    assert bpfsee(*gate, "--suppressions", rules, "--", program).returncode == 0
    fresh = bpfsee(*gate, "--suppressions", rules, "--", program, "more")
    assert (fresh.returncode, fresh.stderr.splitlines()[0]) == (9, "Leaked 6 bytes in 1 block")


def test_the_rules_in_use_are_not_overwritten(bpfsee, tmp_path):
    (tmp_path / "a.supp").write_text("leak:old\n")
    ran = bpfsee("leaks", "--suppressions", "a.supp", "-o", "a.supp", "--", "true", cwd=tmp_path)
    assert (ran.returncode, (tmp_path / "a.supp").read_text()) == (2, "leak:old\n")
