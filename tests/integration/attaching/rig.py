"""A running puppet, a running bpfsee, and what can be seen of them from outside."""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

TOOLS = ["calls", "leaks", "syscalls"]
PROBING_TOOLS = TOOLS[:2]
WAITS = {"hold_ms": 60_000}  # so long that results don't depend on the load
CONTAINER = ["unshare", "--mount", "--pid", "--net", "--fork", "--kill-child"]
PATIENCE_SECONDS = 200 if "bpfsee_guest" in os.environ else 30

# Few probes, as old kernels take a tenth of a second to remove each.
_OPTIONS = {
    "calls": ["-e", "getppid,getpgrp", "--max-overhead", "0", "--by", "process"],
    "leaks": ["--max-overhead", "0"],
    "syscalls": ["--by", "process"],
}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return outcome


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def status(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return dict(line.split(":\t", 1) for line in lines)[field].strip()


def children_of(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def altered_code(pid):
    """The files whose code in a process's memory differs from what is on disk."""
    altered = []
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, permissions, offset, _, inode, *path = line.split()
            if permissions == "r-xp" and inode != "0":
                start, end = (int(word, 16) for word in span.split("-"))
                with open(f"/proc/{pid}/map_files/{start:x}-{end:x}", "rb") as file:
                    original = os.pread(file.fileno(), end - start, int(offset, 16))
                if os.pread(memory.fileno(), len(original), start) != original:
                    altered.append(path[0])
    return altered


class Puppet:
    """tests/workloads/puppet.c"""

    def __init__(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(list(map(str, command)), bufsize=0, **pipes)
        self.own_pid = self.answer()
        self.pid = self.process.pid
        if self.own_pid != self.pid:  # it has a PID namespace, and `unshare` is its parent
            (self.pid,) = children_of(self.pid)

    def send(self, verb, number=0, argument=""):
        self.process.stdin.write(f"{verb} {number} {argument}\n".encode())

    def answer(self):
        return int(self.process.stdout.readline())

    def __call__(self, *command):
        self.send(*command)
        return self.answer()

    def end(self):
        self.process.stdin.close()
        return self.process.wait(PATIENCE_SECONDS)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class Tracer:
    """Reports at short intervals. With `hold_ms`, the target's threads wait for new probes."""

    def __init__(self, tool, *arguments, plain=False, wait=True, hold_ms=None, prefix=(), **env):
        options = [] if plain else _OPTIONS[tool]
        if tool != "leaks" and {"--cgroup", "--all"} & set(arguments):
            options = [*options, "--by", "process"]
        command = [*prefix, sys.executable, "-m", "bpfsee", tool, "-i", "0.03", *options]
        self.process = subprocess.Popen(
            list(map(str, [*command, *arguments])),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "BPFSEE_HOLD_MS": str(hold_ms or ""), "BPFSEE_DEBUG": "1", **env},
            text=True,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self._results, self._last, self._began_ns = queue.Queue(), None, 2**63
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        if wait:
            self.await_probes()

    def _read(self):
        for line in self.process.stdout:
            with contextlib.suppress(ValueError):  # it was killed in mid-line
                self._last = json.loads(line)
                self._began_ns = min(self._began_ns, time.monotonic_ns() - self._last["wall_ns"])
                self._results.put(self._last)
        self._results.put(None)

    def await_probes(self):
        said = ""
        while not (line := self.process.stderr.readline()).startswith("bpfsee: tracing"):
            assert line, said
            said += line

    def fresh(self):
        """A result that was begun after this call."""
        asked_ns, newer = time.monotonic_ns(), 0
        while newer < 2:  # the second makes up for a start that is known only roughly
            result = self._results.get(timeout=PATIENCE_SECONDS)
            assert result, self.process.stderr.read()
            newer += self._began_ns + result["wall_ns"] > asked_ns
        return result

    def last(self, stop=signal.SIGINT):
        if stop:
            self.process.send_signal(stop)
        assert self.process.wait(PATIENCE_SECONDS) == 0, self.process.stderr.read()
        self._reader.join()
        return self._last

    def assert_counts_once(self, puppet, pid=None):
        """Waits for probes that are linked late, and checks that they then count each unit once."""
        pid = pid or puppet.pid
        before = units(self.fresh(), pid)
        eventually(lambda: puppet("work", 1) and units(self.fresh(), pid) > before)
        before = units(self.fresh(), pid)
        puppet("work", 100)
        result = self.fresh()
        assert units(result, pid) - before == 100, result["gaps"]

    def links(self):
        return sum("bpf_link" in target for target in self.descriptors())

    def descriptors(self):
        targets = []
        for name in os.listdir(f"/proc/{self.pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(f"/proc/{self.pid}/fd/{name}"))
        return targets

    def close(self):
        if self.process.poll() is None:  # it takes its links out quicker than the kernel would
            os.killpg(self.pid, signal.SIGTERM)
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self._reader.join()
        self.process.stdout.close()
        self.process.stderr.close()


def units(result, pid=None, plugin=False):
    """How much of the puppet's work, or its plugin's, a result has found."""
    call, caller = ("getpgrp", "plugin_work") if plugin else ("getppid", "work")
    if result["kind"] == "leaks":
        sites = result["sites"]
        rows = [s for s in sites if caller in (frame["function"] for frame in s["stack"][:2])]
    else:
        rows = result.get("functions") or result.get("syscalls") or []
        rows = [row for row in rows if call in row.get("names", [row.get("name")])]
    return sum(row.get("calls", row.get("blocks")) for row in rows if pid in (None, row["pid"]))


def gap(result, words):
    return next((each for each in result["gaps"] if words in each["cause"]), None)


def late_pids(result):
    return {row["pid"] for row in result["functions"] if row["lower_bound"]}
