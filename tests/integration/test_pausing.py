"""A pause that meets an execve leaves the process running."""

import contextlib
import os
import select
import subprocess

from bpfsee.processes import ptrace


def test_a_process_that_keeps_execing(build):
    with subprocess.Popen([build("execs_with_threads")], stdout=subprocess.PIPE) as process:
        try:
            for _ in range(40):
                with contextlib.suppress(ptrace.PauseError), ptrace.paused(process.pid, 0.1, int):
                    pass
                assert select.select([process.stdout], [], [], 10)[0]
                os.read(process.stdout.fileno(), 1 << 16)
        finally:
            process.kill()
