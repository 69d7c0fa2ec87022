"""From made-up records to results and reports, with no engine."""

import errno

import pytest

from bpfsee.analysis.owners import Owner
from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.analysis.syscalls.records import (
    BLOCKED,
    NUMBERS,
    STRUCTS,
    Count,
    Details,
    OpenCall,
    PathCount,
    Records,
    Traffic,
)
from bpfsee.analysis.syscalls.report import Analysis
from bpfsee.analysis.syscalls.subjects import resolved
from bpfsee.processes.locks import blocking_locks
from bpfsee.reporters import document as doc
from bpfsee.reporters.layouts import blocks
from bpfsee.reporters.profile import profile_of
from bpfsee.results.common import Frame

ALL = Owner()
READ, FSYNC, FUTEX, EPOLL_WAIT, OPENAT = 0, 74, 202, 232, 257


def what(nr, error=0, is_slow=False):
    return nr | error << NUMBERS["ERROR_SHIFT"] | is_slow << NUMBERS["SLOW_SHIFT"]


def name(key, form, text, **head):
    return bytes(STRUCTS["name_head"](key=key, form=NUMBERS[f"FORM_{form}"], **head)) + text


def one_frame_each(keys):
    return {key: ((Frame(f"f{key % 10}"),), False) for key in keys}


def test_counts_add_up_into_rows_and_stacks_have_their_errors():
    counts = [
        Count(ALL, 0, what(OPENAT), 1, 5, 50, 20),
        Count(ALL, 0, what(OPENAT, errno.ENOENT), 11, 3, 30, 25),  # the same frames as stack 1
        Count(ALL, 0, what(OPENAT, errno.EACCES), 2, 1, 7, 7),
    ]
    records = Records(counts=counts, name_stacks=one_frame_each)
    result = Analysis(SyscallsOptions(stacks=True)).result(records)
    [row] = result.syscalls
    assert (row.name, row.calls, row.total_ns, row.max_ns) == ("openat", 9, 87, 25)
    assert [(s.calls, s.errors) for s in row.callers] == [(8, {"ENOENT": 3}), (1, {"EACCES": 1})]
    profile = profile_of(result, doc.View(sort="errors"))
    assert [sample.values[profile.default] for sample in profile.samples] == [3, 1]


def test_an_open_call_counts_in_every_table():
    analysis = Analysis(SyscallsOptions(by_fd=True, by_path=True))
    analysis.subjects.receive(name(6, "LINK", b"/var/log/old (deleted)"))
    records = Records(
        traffic=[Traffic(ALL, 6, 2, reads=2, read_bytes=9, ns=4, max_ns=3)],
        open_calls=[
            OpenCall(ALL, 7, 8, what(READ, BLOCKED), 0, 100, (6, 0)),
            OpenCall(ALL, 7, 9, what(OPENAT, BLOCKED), 0, 50),
            OpenCall(ALL, 7, 10, what(FUTEX, BLOCKED), 0, 500),
        ],
        details={9: Details(paths=("/run/fifo",)), 10: Details(arguments=(0xBEEF, 0, 0, 0, 0, 0))},
    )
    result = analysis.result(records)
    [file], [path] = result.descriptors, result.paths
    assert (file.name, file.calls, file.total_ns, file.max_ns) == ("/var/log/old", 3, 104, 100)
    assert (path.path, path.calls, path.errors) == ("/run/fifo", 1, {})
    assert [(row.blocked, row.errors) for row in result.syscalls] == [(1, {})] * 3
    assert [call.subject for call in result.blocked] == [
        "/var/log/old",
        "/run/fifo",
        "futex 0xbeef",
    ]


def test_a_path_whose_name_never_came_is_a_gap():
    analysis = Analysis(SyscallsOptions(by_path=True))
    analysis.subjects.receive(name(6, "PATH", b"a.conf", folder=10))
    analysis.subjects.receive(name(10, "COMPONENTS", b"app\0etc\0"))
    analysis.subjects.receive(name(14, "PATH", b"b.conf", folder=NUMBERS["OTHER_SUBJECTS"]))
    paths = [PathCount(ALL, what(OPENAT), key, key) for key in (6, 14, 18)]
    result = analysis.result(Records(paths=paths))
    assert {row.path: row.calls for row in result.paths} == {"/etc/app/a.conf": 6, "(other)": 32}
    assert not result.complete and result.gaps[0].count == 32


@pytest.mark.parametrize(
    ("path", "whole"),
    [
        (".", "/a/b"),
        ("./c//d/", "/a/b/c/d"),
        ("../../../c", "/c"),
        ("link/../c", "/a/b/link/../c"),
        ("/../c", "/c"),
        ("", '""'),
    ],
)
def test_resolving_follows_no_link(path, whole):
    assert resolved("/a/b", path) == whole


def test_idle_waits_bury_no_slow_call():
    analysis = Analysis(SyscallsOptions(slower_than=0.001))
    for nr, ns in [(FSYNC, 10**6), *((EPOLL_WAIT, 10**9 + n) for n in range(5000))]:
        analysis.add_slow_call(STRUCTS["slow_call"](what=nr, ns=ns, arguments=(3, 2**64 - 1)))
    counts = [
        Count(ALL, 0, what(EPOLL_WAIT, is_slow=True), 0, 5000, 10**13, 10**9),
        Count(ALL, 0, what(FSYNC, is_slow=True), 0, 1, 10**6, 10**6),
    ]
    result = analysis.result(Records(counts=counts))
    assert len(result.slow) == 101 and result.slow[0].arguments == [3, -1, 0, 0]
    assert analysis.slow_calls.least_kept_ns() == [0, 10**9 + 4900]
    verdict, *rest = blocks(result, doc.View(top=1))
    assert verdict.text.endswith("1 slower than 1.00 ms (and 5,000 idle waits)")
    slow, work, idle = ([c.text for c in b.rows[0]] for b in rest if isinstance(b, doc.Table))
    assert {"fsync", "fd 3"} <= set(slow) and "fsync" in work and "epoll_wait" in idle


def test_live_figures_never_step_back():
    analysis = Analysis(SyscallsOptions())
    readings = [Records(counts=[Count(ALL, 0, READ, 0, calls)]) for calls in (900, 400, 950)]
    seen = [analysis.result(each, is_running=True).syscalls[0].calls for each in readings]
    assert seen == [900, 900, 950]


def test_a_waiter_is_matched_to_the_lock_above_it():
    table = """\
1: POSIX  ADVISORY  WRITE 100 08:01:55 0 9
2: POSIX  ADVISORY  WRITE 200 08:01:55 10 19
2: -> POSIX  ADVISORY  WRITE 300 08:01:55 15 15
2:  -> POSIX  ADVISORY  WRITE 400 08:01:55 15 15
"""
    assert [blocking_locks(table, pid, 55) for pid in (300, 400, 100)] == [[200], [200], []]
    assert blocking_locks(table, 300, 5) == []
