"""Keeps a pair of do-nothing programs on the system call tracepoints until it is interrupted.

They show how much of a tracer's cost is the kernel's. The first argument is `raw` or `perf`, for
the two ways onto a tracepoint. With a second, each program reads the clock, as any timing must.
"""

import signal
import sys

from bpfsee.engines.probes.kernel import loading, tracepoints

_READ_CLOCK = bytes.fromhex("8500000005000000")  # call bpf_ktime_get_ns

if __name__ == "__main__":
    way, *reads_clock = sys.argv[1:]
    kind, link = {
        "raw": (loading.RAW_TRACEPOINT, tracepoints.link_raw),
        "perf": (loading.TRACEPOINT, tracepoints.link_perf),
    }[way]
    code = _READ_CLOCK * len(reads_clock) + loading.RETURN_ZERO
    for name in ("sys_enter", "sys_exit"):
        link(loading.load("empty", code, [0], kind), name)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print("attached", flush=True)
    signal.pause()
