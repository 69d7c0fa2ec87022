"""Tab completion, in a real bash."""

import shlex
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("bpfsee rep", ["report"]),
        ("bpfsee report a --format p", ["pprof", "prometheus"]),
        ("bpfsee leaks -- sha256su", ["sha256sum"]),
        ("bpfsee hunt -- cat sha256su", ["-o", "default"]),  # bash's own completion of files
        ("bpfsee fault -- ./a", ["-o", "default"]),
    ],
)
def test_bash_completes(bpfsee, tmp_path, typed, offered):
    program = tmp_path / "bpfsee"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m bpfsee "$@"\n')
    program.chmod(0o755)
    script = bpfsee("completion", "bash").stdout + (
        '\ncompopt() { echo "$@"; }'
        f"\nCOMP_WORDS=({typed}); COMP_CWORD={len(typed.split()) - 1}"
        f'\n_bpfsee_completion {program}; echo "${{COMPREPLY[@]}}"'
    )
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == offered
