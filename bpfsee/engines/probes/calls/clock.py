"""The timer that runs a program's `on_sample` while the target is on a CPU."""

from pathlib import Path

from bpfsee.engines.probes.collector import Trace

# Both are just off a round number, so as not to keep step with the target's timers.
PERIOD_NS = 1_003_000
FINE_PERIOD_NS = 251_000
SAMPLE_COST_NS = 6000

_RATE_LIMIT = Path("/proc/sys/kernel/perf_event_max_sample_rate")


def sample_cpus(trace: Trace) -> None:
    trace.program.attach_cpu_clock("on_sample", PERIOD_NS)
    _check_rate(trace, PERIOD_NS)


def sample_command(trace: Trace, pid: int) -> None:
    """A command's run may be short, so it is sampled more often. No other process pays for that."""
    trace.program.attach_task_clock("on_sample", pid, FINE_PERIOD_NS)
    _check_rate(trace, FINE_PERIOD_NS)


def _check_rate(trace: Trace, period_ns: int) -> None:
    if int(_RATE_LIMIT.read_text()) * period_ns < 2 * 10**9:  # It is applied to each clock tick.
        trace.gaps.add("the kernel may have held samples back", f"Raise {_RATE_LIMIT}.")
