"""The keys of the live screen, at a real terminal."""

import os
import pty
import re
import subprocess
import termios

import pytest
from conftest import BPFSEE


@pytest.mark.kernel
def test_keys_sort_pause_and_quit():
    controller, terminal = pty.openpty()
    before = termios.tcgetattr(terminal)

    def press(key, until):
        os.write(controller, key)
        text = ""
        while not re.search(until, text):
            text += os.read(controller, 65536).decode(errors="replace")
        return text

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as target:
        command = ["setsid", "--ctty", *BPFSEE, "syscalls", "-i", "0.2", "-p", str(target.pid)]
        with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as tracer:
            try:
                press(b"", r"q quit +s sort \(default\)")
                press(b"s", r"s sort \(time\)")
                press(b"p", "paused")
                press(b"s", r"s sort \(calls\) +p resume")
                press(b"p", "p pause")
                press(b"q", r"\x1b\[\?1049l[\s\S]*system call")
                assert tracer.wait() == 0
            finally:
                tracer.kill()
    assert termios.tcgetattr(terminal) == before
    os.close(terminal)
    os.close(controller)
