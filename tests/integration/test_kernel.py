"""What bpfsee takes for granted about the kernel and BCC."""

import os

import pytest

pytestmark = pytest.mark.kernel


@pytest.mark.core
def test_threads_that_share_a_cpu_are_held_and_released_apart(result_of, build):
    """A held thread gives up its CPU in the middle of a BPF program, which the next then runs."""
    script = 'for each in 1 2 3 4; do "$0" deep 1 & done; wait'
    pinned = ["taskset", "-c", min(os.sched_getaffinity(0)), "sh", "-c", script]
    result, _ = result_of("leaks", "--", *pinned, build("extremes.c"), timeout=600)
    assert (result["totals"]["lost"]["blocks"], result["gaps"]) == (4, [])
    assert result["overhead_ns"] < 6 * result["wall_ns"]  # none is held for longer than it lives
