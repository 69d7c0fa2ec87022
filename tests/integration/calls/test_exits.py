"""Returns are seen at instructions that the kernel emulates, wherever one will do."""

import pytest

from bpfsee.arch.x86_64.code.planner import Planner
from bpfsee.arch.x86_64.code.site import RAX, ZERO
from bpfsee.binaries.elf import open_elf
from bpfsee.binaries.probe_plans import Request
from bpfsee.processes.copies import system_library

RBX = 5


@pytest.fixture(scope="module")
def library(build):
    return build("epilogues", "-shared", "-fPIC", output="libepilogues.so")


def plan_of(path, name, **request):
    elf = open_elf(str(path))
    addresses = {each.name: each.address for each in elf.exports}
    trusted = tuple(addresses[each] for each in request.pop("trusted", ()))
    return Planner(elf).plan(Request(addresses[name], trusted=trusted, **request))


@pytest.mark.parametrize(
    ("name", "emulated", "stepped", "results"),
    [
        ("moves_result", 3, 0, {RBX, ZERO}),
        ("fails_fatally", 1, 0, {RAX}),
        ("retries", 1, 0, {ZERO}),
        ("searches", 0, 1, {RAX}),
        ("after_call", 1, 1, {RBX}),
        ("cancellable", 1, 0, {RAX}),
    ],
)
def test_few_exits_are_stepped(library, name, emulated, stepped, results):
    exits = plan_of(library, name, result=True, debugged=True).all_exits
    assert sorted(site.stepped for site in exits) == [False] * emulated + [True] * stepped
    assert {site.result for site in exits} == results


def test_one_probe_sees_an_entry_and_its_exits(library):
    plan = plan_of(library, "commits_at_entry", debugged=True)
    assert len({site.address for site in (plan.entry, *plan.exits)}) == 1 + len(plan.exits)


def test_a_jump_to_malloc_leaves_its_returns_unstepped():
    """Every malloc would pay for those, in any program that imports reallocarray."""
    libc = system_library("libc.so.6")
    exits = plan_of(libc, "reallocarray", trusted=("malloc", "realloc", "free")).exits
    assert any(site.on_return for site in exits)
    assert all(
        site.address - plan_of(libc, "reallocarray").entry.address in range(256)
        for site in exits
        if site.stepped
    )


@pytest.mark.kernel
def test_every_way_out_is_timed(profile, workload, library):
    folder = library.parent
    linked = (f"-L{folder}", f"-Wl,-rpath,{folder}", "-lepilogues")
    # Importing ptrace keeps return probes away.
    program = workload("epilogues", "-DDRIVER", "-Wl,-u,ptrace", *linked)
    seen = profile("--lib", "epilogues", "--", program)
    seen.assert_exact()
    assert {seen[name]["timed_calls"] for name in seen.announced} == {3}


@pytest.mark.kernel
@pytest.mark.parametrize("flags", [(), ("-static",)])
def test_bytes_where_other_functions_share_the_way_out(profile, workload, flags):
    seen = profile("--", workload("calls_moving", *flags, compiler="musl-gcc"))
    names = ["read", "write", "readv", "writev", "pread", "pwrite", "send", "recv"]
    assert {name: seen[name]["bytes"] for name in names} == dict.fromkeys(names, 100)
    assert {seen[name]["timed_calls"] for name in (*names, "dup", "lseek")} == {10}
