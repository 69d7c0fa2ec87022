"""The sign of life on a terminal."""

import contextlib
import os
import pty
import re
import select
import sys

import pytest

pytestmark = pytest.mark.kernel


def test_progress_is_shown_and_then_wiped():
    pid, terminal = pty.fork()
    if not pid:
        command = [sys.executable, "-m", "bpfsee", "calls", "--", "head", "-n1"]
        os.execve(sys.executable, command, {**os.environ, "TERM": "xterm"})
    shown = b""
    with contextlib.suppress(OSError):  # the terminal closes
        while not re.search(rb"bpfsee: \d+ s, \d+ calls\x1b8", shown):
            assert select.select([terminal], [], [], 60)[0], shown
            shown += os.read(terminal, 4096)
        os.write(terminal, b"enough\n")
        while chunk := os.read(terminal, 4096):
            shown += chunk
    os.close(terminal)
    assert os.waitpid(pid, 0)[1] == 0
    assert re.search(rb"enough.*\x1b\[\d+G +\x1b8.*calls to \d+ functions", shown, re.DOTALL)
