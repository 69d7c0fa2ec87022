import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from integration.attaching.rig import Puppet, Tracer, eventually


@pytest.fixture(scope="session")
def program(build):
    return build("puppet.c", "-fno-builtin")


@pytest.fixture(scope="session")
def plugin(build):
    return build("puppet.c", "-DPLUGIN", "-shared", "-fPIC", output="plugin.so")


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(program, cleanup):
    """Starts a puppet, by default the ordinary one."""
    return lambda *words: cleanup.enter_context(contextlib.closing(Puppet(*words or [program])))


@pytest.fixture
def puppet(start):
    return start()


@pytest.fixture
def trace(cleanup):
    return lambda *words, **how: cleanup.enter_context(contextlib.closing(Tracer(*words, **how)))


@pytest.fixture
def image(tmp_path, program, plugin):
    """A container's files, with its own copy of glibc."""
    root = tmp_path / "image"
    for path in ("/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/libc.so.6"):
        (root / path[1:]).parent.mkdir(parents=True)
        shutil.copy(path, root / path[1:])
    for path in (program, plugin):
        shutil.copy(path, root)
    return root


class Cgroup:
    def __init__(self, parent):
        self.path = Path(tempfile.mkdtemp(prefix="bpfsee-test-", dir=parent))
        self._below = []

    def add(self, pid):
        (self.path / "cgroup.procs").write_text(str(pid))

    def child(self):
        self._below.append(Cgroup(self.path))
        return self._below[-1]

    def close(self):
        for child in self._below:
            child.close()
        eventually(self._kill_members)
        self.path.rmdir()

    def _kill_members(self):
        members = (self.path / "cgroup.threads").read_text().split()
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        return not members


@pytest.fixture
def cgroups(cleanup):
    """A cgroup of the test's own, in which it makes the ones that it needs."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    roots = [fields[1] for fields in mounts if fields[2] == "cgroup2"]
    if not roots:
        pytest.skip("cgroup v2 is not mounted")
    return cleanup.enter_context(contextlib.closing(Cgroup(roots[0])))
