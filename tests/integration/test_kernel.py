"""What bpfsee takes for granted about the kernel and BCC."""

import os

import pytest

from bpfsee import api
from bpfsee.kernel import program

pytestmark = pytest.mark.kernel


@pytest.mark.core
def test_threads_that_share_a_cpu_are_held_and_released_apart(result_of, build):
    """A held thread gives up its CPU in the middle of a BPF program, which the next then runs."""
    script = 'for each in 1 2 3 4; do "$0" deep 1 & done; wait'
    pinned = ["taskset", "-c", min(os.sched_getaffinity(0)), "sh", "-c", script]
    result, _ = result_of("leaks", "--", *pinned, build("extremes.c"), timeout=600)
    assert (result["totals"]["lost"]["blocks"], result["gaps"]) == (4, [])
    assert result["overhead_ns"] < 6 * result["wall_ns"]  # none is held for longer than it lives


def test_a_later_copy_stands_in_for_a_hook_that_the_kernel_skips(build, monkeypatch):
    attach = program.Program.attach_tracepoint

    def attach_all_but_the_first(self, tracepoint, name, copies=1):
        attach(self, tracepoint, name, copies)
        if copies > 1:
            os.close(self._attachments.pop(-copies))

    monkeypatch.setattr(program.Program, "attach_tracepoint", attach_all_but_the_first)
    result = api.leaks([build("extremes.c"), "processes", "4"])
    assert (result.totals.lost.blocks, result.gaps) == (4, [])


def test_hooks_that_every_copy_missed_make_a_result_incomplete(monkeypatch):
    monkeypatch.setattr(program, "_skipped_runs", lambda _: 1)
    result = api.calls(["true"])
    assert not result.complete and "skipped by the kernel" in result.gaps[0].cause
