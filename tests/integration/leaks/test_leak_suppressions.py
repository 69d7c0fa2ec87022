"""A suppression means what it means in its own tool."""

import os
import re
import subprocess
from collections import Counter

import pytest

pytestmark = [pytest.mark.kernel, pytest.mark.engines("probes", "preload")]

FLAGS = ("-O0", "-fno-builtin")


def test_valgrinds_generated_entries_match(leaks, build, tmp_path):
    program, rules = build("leaks_every_way.cpp", *FLAGS), tmp_path / "rules"
    valgrind = ["valgrind", "-q", "--leak-check=full", "--gen-suppressions=all"]
    subprocess.run([*valgrind, f"--log-file={rules}", program], check=True)
    result = leaks("--suppressions", rules, program)
    assert not result.sizes("lost", "indirect")
    assert result["totals"]["suppressed"]["blocks"] == 17


@pytest.mark.parametrize(
    "patterns",
    [
        ["^by_re*c$", "^operator new[](unsigned long)", "make_owner"],
        ["libstdc++"],  # it is in the thread's stack, and in no other
        ["libsome.so.1$"],
    ],
    ids=lambda patterns: patterns[-1],
)
def test_leaksanitizer_leaves_the_same_blocks(leaks, build, tmp_path, patterns):
    shared = ("-shared", "-fPIC", "-Wl,-soname,libsome.so.1")
    library = build("leaks_every_way.cpp", *FLAGS, *shared, output="libsome.so.1.2")
    (tmp_path / "libsome.so.1").symlink_to(library)
    (tmp_path / "rules").write_text("".join(f"leak:{pattern}\n" for pattern in patterns))
    link = ["g++", "libsome.so.1", f"-Wl,-rpath,{tmp_path}", "-o"]
    for words in (["plain"], ["checked", "-fsanitize=leak"]):
        subprocess.run([*link, *words], cwd=tmp_path, check=True)
    environment = os.environ | {"LSAN_OPTIONS": "suppressions=rules:fast_unwind_on_malloc=0"}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    theirs = re.findall(r"leak of (\d+) byte", subprocess.run("./checked", **options).stderr)
    ours = leaks("--suppressions", "rules", "./plain", cwd=tmp_path)
    assert ours.sizes("lost", "indirect") == Counter(map(int, theirs))
    assert ours.sizes("suppressed")
