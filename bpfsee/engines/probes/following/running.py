"""Links the probes of processes that don't stop for them, and marks what they did meanwhile."""

import time
from typing import NamedTuple

from bpfsee.engines.probes.collector import Trace
from bpfsee.engines.probes.following.examiner import Examiner
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.following.linker import MOST_LINKED_PROCESSES
from bpfsee.engines.probes.kernel.clock import kernel_ns
from bpfsee.processes import procfs

# Making a link slows every fork on the machine, so a child must live this long to get one.
_YOUTH_NS = 100_000_000
_SLICE_SECONDS = 0.02  # After this, stopped threads and the clock get a turn.


class _Entry(NamedTuple):
    since_ns: int  # From this time on, it may have run code that lacks probes.
    due_ns: int = 0


class RunningProcesses:
    def __init__(self, trace: Trace, examiner: Examiner) -> None:
        self._trace, self._examiner, self._linker = trace, examiner, trace.linker
        self._next: dict[Image, _Entry] = {}
        self._later: dict[Image, _Entry] = {}
        self._crowded_out: set[Image] = set()

    def __bool__(self) -> bool:
        """Whether any process is due to be examined."""
        return bool(self._next)

    def add(self, image: Image, since_ns: int) -> None:
        """Queues a process whose code changed at `since_ns`."""
        image.is_examined = False
        if image not in self._later:
            self._next.setdefault(image, _Entry(since_ns))

    def add_child(self, image: Image) -> None:
        """Queues a child that has none of its parent's links, for when it is old enough."""
        image.is_examined = False
        self._put_off(image, _Entry(image.began_ns, image.began_ns + _YOUTH_NS))

    def ended(self, image: Image, successor: Image | None) -> bool:
        """Returns whether it was still waiting. After an exec, its successor keeps its place."""
        entry = self._next.pop(image, None) or self._later.pop(image, None)
        self._crowded_out.discard(image)
        if entry and entry.due_ns and successor:
            self._later[successor], successor.is_late = entry, image.is_late
        return entry is not None

    def serve(self) -> list[Image]:
        """Examines the oldest ones while there is time, and returns them."""
        served, until = [], time.monotonic() + _SLICE_SECONDS
        while self._next and time.monotonic() < until:
            image = next(iter(self._next))
            entry = self._next.pop(image)
            if self._linker.has_room_for(image):
                self._examine(image, entry.since_ns)
                served.append(image)
            else:
                self._put_off(image, entry)
                self._note_crowded_out(image)
        return served

    def tick(self) -> None:
        now_ns = kernel_ns()
        for image in [image for image, entry in self._later.items() if entry.due_ns <= now_ns]:
            self._next[image] = self._later.pop(image)

    def _put_off(self, image: Image, entry: _Entry) -> None:
        self._later[image] = entry
        self._trace.mark_late(image)

    def _examine(self, image: Image, since_ns: int) -> None:
        if self._trace.target.launch and not image.code and self._is_debugged(image):
            cause = "programs were started by a debugger, which probes could mislead, and have none"
            self._trace.gaps.add(cause, "Trace them without the debugger.", name=image.comm)
            image.is_late = image.is_named_late = True
            return
        self._examiner.examine(image)
        if self._linker.last_linked_ns(image) > since_ns:
            self._examiner.examine(image)  # It may have loaded more before its hooks were in.
            self._trace.mark_late(image)
        elif not image.is_examined:  # It has gone.
            self._trace.mark_late(image)

    def _is_debugged(self, image: Image) -> bool:
        follower = int(self._trace.program["control"].share()["follower"][0])
        return procfs.tracer_of(image.pid) not in (0, follower)

    def _note_crowded_out(self, image: Image) -> None:
        is_new = image not in self._crowded_out and self._trace.images.is_reported(image)
        if self._linker.is_full and is_new:
            self._crowded_out.add(image)
            other_way = "add --allow-bystanders" if self._trace.target.cgroup else "use --all"
            self._trace.gaps.add(
                f"processes were left without probes while {MOST_LINKED_PROCESSES} had them",
                f"Trace fewer processes, or {other_way}.",
                name=image.comm,
            )
