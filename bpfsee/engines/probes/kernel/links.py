"""The ways to hand the program of a uprobe or a timer to the kernel."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bpfsee.engines.probes.kernel.syscall import Command, attributes, bpf
from bpfsee.linux import syscall

_ATTACH_PERF_EVENT, ATTACH_UPROBE_MULTI = 41, 48
_PERF_FLAG_FD_CLOEXEC = 8

Probe = tuple[int, int]  # an offset in the file, and a cookie


def link_many(program: int, path: bytes, probes: Sequence[Probe], pid: int) -> int:
    offsets, cookies = np.array(probes, np.uint64).T.copy()
    fields = (program, 0, ATTACH_UPROBE_MULTI, 0, path, offsets, 0, cookies, len(probes))
    return bpf(Command.LINK_CREATE, attributes("IIIIQQQQIIi4x", *fields, 0, pid))


def link_one(program: int, path: bytes, probe: Probe, tid: int) -> int:
    offset, cookie = probe
    settings = event_settings(_uprobe_event_type(), 0, 1, uprobe=(path, offset))
    place = (tid, -1) if tid else (-1, 0)  # a program runs on every CPU, whichever is named
    return link_event(program, settings, place, cookie)


def link_cpu_clock(program: int, cpu: int, period_ns: int) -> int:
    """Samples one CPU while it isn't idle.

    An idle CPU has no clock ticks, so samples there would count as a flood. The kernel would then
    pause them, and miss the start of the next burst of work.
    """
    software, cpu_clock, exclude_idle = 1, 0, 1 << 7
    settings = event_settings(software, cpu_clock, period_ns, exclude_idle)
    return link_event(program, settings, (-1, cpu), 0)


def link_task_clock(program: int, pid: int, period_ns: int) -> int:
    """Samples a process, and the threads and processes that it starts from now on."""
    software, task_clock, inherit = 1, 1, 1 << 1
    settings = event_settings(software, task_clock, period_ns, inherit)
    return link_event(program, settings, (pid, -1), 0)


def event_settings(
    kind: int, config: int, period: int = 0, flags: int = 0, uprobe: tuple[object, int] = (0, 0)
) -> object:
    """A `struct perf_event_attr`. `uprobe` is a path, which the caller keeps, and an offset."""
    return attributes("IIQQ16xQ8xQQ40x", kind, 112, config, period, flags, *uprobe)


def link_event(program: int, settings: object, place: tuple[int, int], cookie: int) -> int:
    event = syscall("perf_event_open", settings, *place, -1, _PERF_FLAG_FD_CLOEXEC)
    try:
        attr = attributes("IIIIQ", program, event, _ATTACH_PERF_EVENT, 0, cookie)
        return bpf(Command.LINK_CREATE, attr)
    finally:
        os.close(event)


@functools.cache
def _uprobe_event_type() -> int:
    return int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
