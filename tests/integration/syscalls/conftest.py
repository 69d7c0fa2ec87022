import contextlib
import functools
import json
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter

import pytest

_CALL = re.compile(r"^(?:\d+ +)?(\w+)\(", re.MULTILINE)


@pytest.fixture(scope="session")
def cases(build):
    return build("syscall_cases", "-w")


@pytest.fixture(scope="session", params=["probes", "ptrace"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def syscalls(result_of, engine):
    """The JSON result, with `rows` by name where the names are unique."""

    def run(*args, **options):
        result, process = result_of("syscalls", "--engine", engine, *args, **options)
        rows = {row["name"]: row for row in result["syscalls"]}
        return {**result, "rows": rows, "stdout": process.stdout, "stderr": process.stderr}

    return run


@pytest.fixture(scope="session")
def strace(tmp_path_factory):
    """Calls by name, from the full log: `strace -c` leaves out those that never return."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    log = tmp_path_factory.mktemp("strace") / "log"

    @functools.cache
    def run(*command, options=()):
        words = ["strace", "-f", "-o", log, *options, "--", *command]
        subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        return Counter(_CALL.findall(log.read_text(errors="replace")))

    return run


class Server:
    """A process that says "ready", and again after each line that it is sent."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid
        assert process.stdout.readline() == "ready\n"

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "ready\n"


@pytest.fixture
def serve():
    with contextlib.ExitStack() as started:

        def start(*command):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = started.enter_context(subprocess.Popen(command, **pipes))
            started.callback(process.kill)
            return Server(process)

        yield start


@pytest.fixture
def attached():
    """Traces during the block. The list that it gives then holds each result."""

    @contextlib.contextmanager
    def attach(*args):
        command = [sys.executable, "-m", "bpfsee", "syscalls", "--format", "json", *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        results = []
        with subprocess.Popen(command, **pipes) as tracer:
            try:
                line = tracer.stderr.readline()
                assert line.startswith("bpfsee: tracing"), line
                yield results
            finally:
                tracer.send_signal(signal.SIGINT)
            output, errors = tracer.communicate(timeout=60)
        assert tracer.returncode == 0, errors
        results += map(json.loads, output.splitlines() if "-i" in args else [output])

    return attach
