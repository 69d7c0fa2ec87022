"""From a process's addresses to named stacks, with no engine and no privileges."""

import contextlib
import os
import shutil
import subprocess

import pytest

from bpfsee.binaries import modules
from bpfsee.binaries.address_space import AddressSpace, UnreadFile
from bpfsee.binaries.modules import Modules
from bpfsee.binaries.namer import Namer, WalkedStack
from bpfsee.processes import procfs
from bpfsee.results.common import Frame, Result
from bpfsee.results.gaps import Gaps

EXPECTED = ["handler", "<signal handler called>", "traps", "inlined", "main"]


@pytest.fixture(autouse=True)
def without_map_files(monkeypatch):
    """As for any user but root."""

    def refusing(path, root=None, real=modules.open_regular):
        if "/map_files/" in path:
            raise PermissionError
        return real(path, root)

    monkeypatch.setattr(modules, "open_regular", refusing)


@contextlib.contextmanager
def standing(program):
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.pid, list(map(int, process.stdout.readline().split()))


def functions(stack):
    assert not stack.is_cut
    return [frame.function for frame in stack.frames]


def test_a_deleted_program_is_named_through_its_signal_handler(build, tmp_path):
    with standing(shutil.copy(build("stands_still.c"), tmp_path / "app")) as (pid, returns):
        (tmp_path / "app").unlink()
        places = AddressSpace(Modules(Gaps()).mapped_by(pid)).places(returns)
    assert functions(Namer().name_all({1: WalkedStack(places, False)})[1]) == EXPECTED


def test_a_process_that_has_gone_is_named_from_its_map(build):
    with standing(build("stands_still.c")) as (pid, returns):
        mappings = procfs.executable_mappings(pid)
    places = AddressSpace(Modules(Gaps()).mapped_in(mappings, pid)).places(returns)
    assert functions(Namer().name(places, is_whole=False)) == EXPECTED


def test_a_file_that_was_replaced_is_a_gap_and_gives_no_wrong_names(build, tmp_path):
    with standing(shutil.copy(build("stands_still.c"), tmp_path / "app")) as (pid, returns):
        mappings = procfs.executable_mappings(pid)
        os.replace(shutil.copy("/bin/true", tmp_path), tmp_path / "app")
    gaps, result = Gaps(), Result()
    places = AddressSpace(Modules(gaps).mapped_in(mappings)).places(returns)
    gaps.add_to(result)
    assert Namer().name(places, is_whole=False).frames[0] == Frame()
    assert [gap.cause.rpartition(": ")[2] for gap in result.gaps] == [str(tmp_path / "app")]


def test_our_own_library_is_hidden_and_an_unread_file_keeps_its_name():
    places = [(UnreadFile("/tmp/libbpfsee_shim.so"), 9), (UnreadFile("/lib/libx.so"), 15)]
    assert Namer().name(places, False) == ((Frame(module="libx.so", offset=16),), True)


def test_a_function_is_found_by_its_whole_name_in_all_its_versions():
    libc = Modules(Gaps()).of_path("/usr/lib/x86_64-linux-gnu/libc.so.6")
    for name in ("memcpy", "exit", "exi", "pthread_cond_wait", "pthread_cond", "stdout", ""):
        expected = {each.address for each in libc.elf.exports if each.name == name}
        assert sorted(libc.addresses_of(name)) == sorted(expected)
    assert len(libc.addresses_of("pthread_cond_wait")) == 2
