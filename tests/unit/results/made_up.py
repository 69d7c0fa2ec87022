"""Small results with known figures. `name` stands in every place that holds a target's text."""

from bpfsee.results.calls import CallsResult, FunctionRow
from bpfsee.results.common import Bucket, CallSite, Exit, Frame, Gap
from bpfsee.results.fault import FaultResult, FunctionFaults, Injection
from bpfsee.results.heap import Group, HeapResult, HeapTotals, Holder, Region
from bpfsee.results.hunt import Finding, HuntResult, Notice
from bpfsee.results.leaks import (
    AllocationSite,
    Amount,
    GrowingSite,
    HeapSample,
    LeakSite,
    LeaksResult,
    SuppressionHits,
    Totals,
)
from bpfsee.results.syscalls import DescriptorRow, SyscallRow, SyscallsResult

BUCKETS = [Bucket(512, 1024, 60), Bucket(1024, 2048, 35), Bucket(65536, 131072, 5)]


def stack(*functions, line=10, file="src/app.c"):
    return tuple(Frame(name, file, line + i, "app", 0x1000 + i) for i, name in enumerate(functions))


def common(name):
    return {
        "target": f"./app {name}",
        "wall_ns": 2_000_000_000,
        "exit": Exit(code=0),
        "gaps": [Gap(f"{name} outlived the command", 1, "Use --wait-all.")],
        "notes": [f"{name} is a note."],
        "overhead_ns": 30_000_000,
    }


def calls(name="parse"):
    def row(names, calls, timing, total_ns=None, **more):
        timed = calls if total_ns else 0
        more |= {"calls": calls, "timing": timing, "total_ns": total_ns, "timed_calls": timed}
        return FunctionRow(names=names, library="libc.so.6", **more)

    callers = [CallSite(stack(name), 70, 600_000), CallSite(stack("main"), 30, 300_000)]
    functions = [
        row(["memcpy", "memmove"], 1_000_000, "too-short", bytes=64_000_000),
        row(["qsort"], 2, "estimate", 5_000_000),
        row([name], 100, "measured", 900_000, histogram=BUCKETS, callers=callers),
        row(["longjmp"], 3, "unsafe"),
        row(["malloc"], 5000, "measured", 400_000, lower_bound=True),
    ]
    return CallsResult(functions=functions, **common(name))


def syscalls(name="parse"):
    def row(name, nr, calls, total_ns, **more):
        more |= {"calls": calls, "total_ns": total_ns, "max_ns": total_ns // 2}
        return SyscallRow(name=name, nr=nr, abi="x86_64", **more)

    callers = [CallSite(stack("flush", name, "main", file=name), 90, 8_000_000)]
    rows = [
        row("write", 1, 100, 9_000_000, histogram=BUCKETS, callers=callers, pid=7, comm=name),
        row("write", 1, 11, 1000, pid=8, comm="sh"),
        row("openat", 257, 9, 4100, errors={"ENOENT": 2, "EACCES": 1}, pid=7, comm=name),
        row("read", 0, 4, 1_500_000_000, blocked=1, blocked_ns=1_400_000_000, pid=8, comm="sh"),
    ]
    descriptors = [
        DescriptorRow(name=name, calls=100, writes=100, written_bytes=100, total_ns=9_000_000),
        DescriptorRow(
            name="tcp 127.0.0.1:50000 -> 127.0.0.1:6379", calls=4, reads=4, read_bytes=8192
        ),
    ]
    return SyscallsResult(syscalls=rows, descriptors=descriptors, **common(name))


def leak(state, blocks, size, frames, pid=7, exe="./app", **more):
    more |= {"blocks": blocks, "bytes": blocks * size, "sizes": [(size, blocks)]}
    return LeakSite(pid=pid, exe=exe, state=state, stack=frames, **more)


def leaks_of(sites, **more):
    totals = Totals()
    for site in sites:
        for state in ("unfreed", site.state):
            old = getattr(totals, state)
            setattr(totals, state, Amount(old.blocks + site.blocks, old.bytes + site.bytes))
    return LeaksResult(**{"exit": Exit(code=0), "totals": totals, "sites": sites, **more})


def leaks(name="parse"):
    deep = stack("xmalloc", name, "main", file=f"src/{name}.c")
    stripped = (Frame(module="/usr/bin/sort", offset=0x4A10),)
    return leaks_of(
        [
            leak("lost", 2, 64, deep, exe=name),
            leak("lost", 1, 64, deep, exe=name, pid=8),
            leak("lost", 1, 1000, stack("load", "main"), cut=True),
            leak("indirect", 4, 16, stack("add_node", "load", "main")),
            leak("reachable", 1, 4096, stack("open_log", "main")),
            leak("lost", 1, 24, stripped, pid=9, exe="/usr/bin/sort", distribution=True),
        ],
        allocations=1200,
        frees=1190,
        allocated_bytes=5_000_000,
        peak_bytes=900_000,
        busiest=[AllocationSite(exe=name, allocations=1000, bytes=64_000, stack=deep)],
        growing=[
            GrowingSite(pid=7, exe=name, bytes=192, bytes_per_second=96, steadiness=1.0, stack=deep)
        ],
        heap_over_time=[HeapSample(i * 10**8, 9000 * i * (20 - i) + 5504) for i in range(21)],
        suppressions=[SuppressionHits(rule=f"leak:{name}")],
        pause_ns=3_000_000,
        **common(name),
    )


def heap(name="parse"):
    return HeapResult(
        exe=name,
        allocator="glibc",
        arenas=2,
        resident_bytes=9000,
        regions=[Region("heap", 6000), Region("file", 3000)],
        totals=HeapTotals(lost=Amount(2, 176), reachable=Amount(9, 1656), free=Amount(1, 400)),
        groups=[
            Group(state="reachable", type=name, size=184, blocks=9, bytes=1656, holder=name),
            Group(state="lost", type=None, size=88, blocks=2, bytes=176, contents=[name]),
        ],
        holders=[Holder(name, 9, 1656)],
        trimmable_bytes=0,
        pause_ns=3_000_000,
        **common(name),
    )


def fault(name="parse"):
    return FaultResult(
        seed=42,
        injected=21,
        functions=[FunctionFaults(name=name, calls=30, injected=21, left_whole={name: 9})],
        injections=[Injection(function="open", errno="ENOSPC", path=name, stack=stack(name))],
        replay=["fault", "--seed", "42", "--", "./app", name],
        **common(name),
    )


def hunt(name="parse"):
    seen = {
        "function": "open",
        "fault": f"open of {name} fails",
        "errno": "EMFILE",
        "path": name,
        "detail": name,
        "stack": stack(name, "main"),
        "replay": ["fault", "--fail", "open", "--", "./app", name],
    }
    findings, notices = [Finding(outcome="crash", **seen)], [Notice(reason="message", **seen)]
    return HuntResult(runs=57, sites=9, findings=findings, notices=notices, **common(name))


KINDS = [calls, syscalls, leaks, heap, fault, hunt]

HOSTILE = (
    "=cmd|'</script><img src=x onerror=alert(1)>\x1b]0;title\x07\x9b31m\n\r\t;\",\\\u202e\udcff"
)
