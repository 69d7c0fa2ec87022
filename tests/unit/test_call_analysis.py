"""From records to rows, with no engine."""

import random

import pytest

from bpfsee.analysis.calls.choice import Choice
from bpfsee.analysis.calls.entries import Entries, StackSamples
from bpfsee.analysis.calls.options import CallsOptions
from bpfsee.analysis.calls.records import Counters, RunRecord
from bpfsee.analysis.calls.rows import counted_result
from bpfsee.analysis.owners import Owner
from bpfsee.binaries.modules import Modules
from bpfsee.binaries.namer import Namer, WalkedStack
from bpfsee.results.common import Frame
from bpfsee.results.gaps import Gaps

US, MS = 1000, 1_000_000
PERIOD_NS = 250 * US


def analyse(sampled_ns, options=None, **functions):
    run, gaps = RunRecord(PERIOD_NS, sampled_ns), Gaps()
    for name, counters in functions.items():
        record = run.function(Owner(), "libc.so.6", [name])
        record.add(counters, (Frame("main"),))
    result = counted_result(run, options or CallsOptions(), gaps)
    gaps.add_to(result)
    return result, {row.names[0]: row for row in result.functions}


def timed(calls, each_ns, **others):
    overhead_ns = calls * US
    return Counters(
        calls, timed_calls=calls, raw_ns=calls * each_ns + overhead_ns, overhead_ns=overhead_ns
    )._replace(**others)


def test_a_share_is_of_the_whole_run():
    result, rows = analyse(
        100 * MS,
        memset=timed(1, MS, long_calls=1, sampled_timed_ns=MS),
        strlen=Counters(10**6, sampled_calls=10**6, sampled_untimed_ns=60 * MS),
    )
    assert [row.names for row in result.functions] == [["strlen"], ["memset"]]
    assert (rows["strlen"].share, rows["strlen"].timing) == (0.6, "estimate")
    assert (rows["memset"].share, rows["memset"].timing) == (0.01, "measured")
    assert rows["strlen"].callers[0].total_ns == 60 * MS


def test_waits_are_part_of_the_run_but_waits_for_a_cpu_are_not():
    sleep = timed(1, 300 * MS, long_calls=1, asleep_ns=100 * MS, queued_ns=200 * MS)
    result, rows = analyse(100 * MS, usleep=sleep)
    assert (result.run_ns, rows["usleep"].share) == (200 * MS, 0.5)
    assert rows["usleep"].total_ns == 300 * MS


def test_a_wait_for_a_child_takes_no_share_from_its_work():
    work = Counters(1000, sampled_calls=1000, sampled_untimed_ns=90 * MS)
    wait = timed(1, 100 * MS, long_calls=1, asleep_ns=100 * MS)
    _, rows = analyse(100 * MS, waitpid=wait, strlen=work)
    assert (rows["strlen"].share, rows["waitpid"].share) == (0.9, 0)
    assert rows["waitpid"].total_ns == 100 * MS


def test_a_run_that_is_too_short_to_sample_has_no_shares():
    _, rows = analyse(0, write=timed(3, 30 * US, long_calls=3))
    assert (rows["write"].total_ns, rows["write"].share) == (90 * US, None)


def test_noise_of_short_calls_gives_way_to_samples_and_keeps_a_wait():
    noisy = timed(10**6, 400, sampled_timed_ns=10 * MS, asleep_ns=50 * MS)
    _, rows = analyse(50 * MS, pthread_mutex_lock=noisy)
    assert (rows["pthread_mutex_lock"].total_ns, rows["pthread_mutex_lock"].share) == (60 * MS, 0.6)


def test_what_has_no_time_has_no_share():
    chance = Counters(5, sampled_calls=5, sampled_untimed_ns=PERIOD_NS)
    _, rows = analyse(MS, strlen=chance, getpid=timed(5, 100), exit=Counters(1))
    assert {name: (row.timing, row.total_ns, row.share) for name, row in rows.items()} == {
        "strlen": ("too-short", None, None),
        "getpid": ("too-short", None, None),
        "exit": ("unsafe", None, None),
    }


def test_counting_alone():
    result, rows = analyse(0, CallsOptions(count_only=True), strlen=Counters(5, doubtful_calls=2))
    assert (rows["strlen"].timing, rows["strlen"].lower_bound) == ("off", True)
    assert (result.run_ns, result.complete, result.gaps[0].count) == (None, False, 2)


def test_shares_of_calls_that_do_not_nest_never_pass_the_whole():
    generator = random.Random(1)
    for _ in range(200):
        functions = {
            f"f{number}": timed(
                generator.choice([1, 100, 10**6]),
                generator.choice([10, US, MS]),
                long_calls=generator.choice([0, 100]),
                sampled_timed_ns=generator.randrange(100) * PERIOD_NS,
            )
            for number in range(5)
        }
        result, _ = analyse(sum(each.sampled_timed_ns for each in functions.values()), **functions)
        assert 0 < sum(row.share or 0 for row in result.functions) < 1.001


@pytest.mark.parametrize(
    ("strays", "others", "is_complete"), [(5, 10, True), (40, 1000, True), (400, 1000, False)]
)
def test_samples_go_to_the_called_function(strays, others, is_complete):
    choice, modules = Choice(CallsOptions(sample=True)), Modules(Gaps())
    with open("/proc/self/maps") as maps:
        libc = modules.of_path(next(line.split()[-1] for line in maps if "/libc.so" in line))
    choice.take_in([libc], Gaps())
    in_qsort = WalkedStack([(libc, libc.addresses_of("qsort_r")[0])], False)
    sampled = [
        StackSamples(Owner(), WalkedStack([], False), strays),
        StackSamples(Owner(), in_qsort, others),
    ]
    result = Entries(choice, Namer(), has_whole_stacks=False).result(sampled, MS)
    assert [(row.names, row.sampled_ns) for row in result.functions] == [(["qsort_r"], others * MS)]
    assert (result.sampled_ns, result.complete) == ((strays + others) * MS, is_complete)
    assert (result.gaps[0].count, result.gaps[0].cause[:12]) == (strays, "samples fell")
