"""The traced processes, as the kernel side reports them."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bpfsee.binaries.modules import MappedCode, Module
from bpfsee.engines.probes.kernel.maps import ONLY_EXISTING, ONLY_NEW
from bpfsee.engines.probes.kernel.program import Program
from bpfsee.engines.probes.kernel.shared import Event
from bpfsee.processes import procfs
from bpfsee.processes.selection import ProcessFilter

_FIRST_ENROLLED = 1 << 31  # The kernel side numbers its images from 1.


class ProcessEvent(NamedTuple):
    """One record from the ring buffer: a `struct event` of bpf/scope.h."""

    at_ns: int
    amount: int
    kind: Event
    pid: int
    tid: int
    image: int
    owner: int
    detail: int
    flags: int
    comm: bytes
    path: bytes

    @classmethod
    def parse(cls, layout: np.dtype[Any], record: bytes) -> "ProcessEvent":
        *numbers, comm, path = np.frombuffer(record.ljust(layout.itemsize, b"\0"), layout)[0].item()
        return cls._make([*numbers, comm.tobytes(), path.tobytes()])


@dataclass(eq=False)
class Image:
    """One process running one program: fork and exec each begin a new image."""

    number: int
    pid: int
    owner: int  # names the process in its own links, as in `struct process`
    comm: str
    exe: str
    origin: Event  # JOIN (it was running already), FORK or EXEC
    began_ns: int = 0  # 0 if it was there before the trace
    code: list[MappedCode] = field(default_factory=list)
    layout: int = 0  # the number of its table of code in bpf/stacks.h
    has_own_links: bool = False  # Some links are bound to this process, and a child lacks them.
    can_remap: bool = True  # It may be given private copies of its code.
    is_examined: bool = False
    is_late: bool = False  # It ran for a while without some of its probes.
    is_named_late: bool = False  # Its process has been counted in the gap for that.
    is_alive: bool = True
    real_exe: str = ""  # absolute, without links; empty if it ended too soon

    @property
    def modules(self) -> list[Module]:
        return list(dict.fromkeys(each.module for each in self.code))

    def __str__(self) -> str:
        return f"{self.comm} ({self.pid})"


class Images:
    def __init__(self, program: Program, selection: ProcessFilter) -> None:
        self._processes, self._known = program["processes"], program["images"]
        self._selection = selection
        self._numbers = itertools.count(_FIRST_ENROLLED)
        self._by_number: dict[int, Image] = {}
        self._by_pid: dict[int, Image] = {}
        self._waiting = 0

    def __iter__(self) -> Iterator[Image]:
        """Yields the images that are alive."""
        return iter(list(self._by_pid.values()))

    def __len__(self) -> int:
        return len(self._by_pid)

    def get(self, number: int) -> Image | None:
        return self._by_number.get(number)

    def of_pid(self, pid: int) -> Image | None:
        return self._by_pid.get(pid)

    def is_followed(self, pid: int) -> bool:
        """Whether the kernel side knows the process. Its event may still be on the way."""
        return self._processes.get(pid) is not None

    def is_reported(self, image: Image) -> bool:
        return self._selection.admits(image.exe, image.real_exe, image.comm)

    def enrol(self, pid: int, waiting: bool = False) -> Image | None:
        """Takes in a running process. Returns None if it has gone, or is known already.

        `waiting` says that it is a launched command that hasn't run execve yet.
        """
        number = next(self._numbers)
        if pid in self._by_pid or not self._processes.put(pid, (number, number, waiting), ONLY_NEW):
            return None
        self._known.put(number, (0, 0, 0, 0, 0))
        if procfs.live_thread(pid) is None:  # It has gone, so no event will tell of its end.
            self._processes.delete(pid)
            self._known.delete(number)
            return None
        if waiting:
            self._waiting = number
        image = self._add(number, pid, number, procfs.comm(pid), "", Event.JOIN)
        if waiting:  # It is still a copy of bpfsee, whose names no filter should match.
            image.comm = image.exe = image.real_exe = ""
        return image

    def begin(self, event: ProcessEvent) -> Image:
        """Adds the image that a join, fork or exec has begun."""
        is_unsure = event.kind == Event.JOIN  # The event may name whoever moved the process.
        comm = (is_unsure and procfs.comm(event.pid)) or _text(event.comm)
        exe = _text(event.path)
        before = self._by_number.get(event.detail)
        if event.kind == Event.FORK and before:
            exe = before.exe
        image = self._add(event.image, event.pid, event.owner, comm, exe, event.kind)
        image.began_ns = event.at_ns
        if before and event.kind == Event.FORK:
            image.code, image.layout, image.real_exe = before.code, before.layout, before.real_exe
            image.has_own_links, image.is_examined = before.has_own_links, before.is_examined
            image.can_remap = before.can_remap
            image.is_late = before.is_late and not before.has_own_links
        elif before and before.number == self._waiting:  # That execve counts as the command's.
            before.comm, before.exe = image.comm, image.exe
        return image

    def end(self, image: Image, event: ProcessEvent | None = None) -> None:
        image.is_alive = False
        if event and event.kind == Event.EXIT and event.tid == event.pid:
            image.comm = _text(event.comm)  # It may have renamed itself.
        if self._by_pid.get(image.pid) is image:
            del self._by_pid[image.pid]

    def forget(self, image: Image) -> None:
        del self._by_number[image.number]

    def vanished(self) -> list[Image]:
        """Returns the images that have ended, though their events were lost."""
        keys, values = self._processes.items()
        alive = dict(zip(keys.tolist(), values["image"].tolist(), strict=True))
        return [image for image in self if alive.get(image.pid) != image.number]

    def publish(self, image: Image, linked_thread: int) -> None:
        """Tells the kernel side what examining the image has found."""
        if not image.code:
            return
        loader = (0, 0, 0)
        for module, start, end, vaddr in image.code:
            if module.is_loader:
                loader = (start - vaddr, end - start + vaddr, module.number)
        self._known.put(image.number, (*loader, image.layout, linked_thread), ONLY_EXISTING)

    def _add(self, number: int, pid: int, owner: int, comm: str, exe: str, origin: Event) -> Image:
        real_exe = "" if exe else procfs.executable(pid)
        image = Image(number, pid, owner, comm, exe or real_exe or comm, origin, real_exe=real_exe)
        self._by_number[number] = self._by_pid[pid] = image
        return image


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])
