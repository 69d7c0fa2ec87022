"""Returns are seen at instructions that the kernel emulates, wherever one will do."""

import pytest

from bpfsee.arch.x86_64.code.planner import Planner
from bpfsee.arch.x86_64.code.site import RAX, ZERO
from bpfsee.binaries.elf import open_elf
from bpfsee.binaries.probe_plans import Request

RBX = 5


@pytest.fixture(scope="module")
def library(build):
    return build("epilogues", "-shared", "-fPIC", output="libepilogues.so")


def plan_of(path, name, **request):
    elf = open_elf(str(path))
    addresses = {each.name: each.address for each in elf.exports}
    return Planner(elf).plan(Request(addresses[name], **request))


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
    exits = plan_of(library, name, result=True).all_exits
    assert sorted(site.stepped for site in exits) == [False] * emulated + [True] * stepped
    assert {site.result for site in exits} == results


def test_one_probe_sees_an_entry_and_its_exits(library):
    plan = plan_of(library, "commits_at_entry")
    assert len({site.address for site in (plan.entry, *plan.exits)}) == 1 + len(plan.exits)


@pytest.mark.kernel
def test_every_way_out_is_timed(profile, workload, library):
    folder = library.parent
    linked = (f"-L{folder}", f"-Wl,-rpath,{folder}", "-lepilogues")
    program = workload("epilogues", "-DDRIVER", *linked)
    seen = profile("--lib", "epilogues", "--", program)
    seen.assert_exact()
    assert {seen[name]["timed_calls"] for name in seen.announced} == {3}


@pytest.mark.kernel
@pytest.mark.parametrize("flags", [(), ("-static",)])
def test_bytes_where_other_functions_share_the_way_out(probes, workload, flags):
    seen = probes("--", workload("calls_moving", *flags, compiler="musl-gcc"))
    names = ["read", "write", "readv", "writev", "pread", "pwrite", "send", "recv"]
    assert {name: seen[name]["bytes"] for name in names} == dict.fromkeys(names, 100)
    assert {seen[name]["timed_calls"] for name in (*names, "dup", "lseek")} == {10}
