"""The processes that are running without their probes, and won't stop at a hook to get them."""

import time
from collections.abc import Iterator

from bpfsee.engines.probes.collector import Trace
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.following.linker import MOST_LINKED_PROCESSES

_SLICE_SECONDS = 0.02  # then held threads and the clock get a turn


class Waitlist:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._new: dict[Image, None] = {}
        self._passed_over: dict[Image, None] = {}
        self._crowded_out: dict[Image, None] = {}  # until a linked process ends
        self._queues = (self._crowded_out, self._passed_over, self._new)

    def __contains__(self, image: Image) -> bool:
        return any(image in queue for queue in self._queues)

    def add(self, image: Image) -> None:
        self._new[image] = None

    def discard(self, image: Image) -> None:
        for queue in self._queues:
            queue.pop(image, None)

    def take_turns(self) -> Iterator[Image]:
        """The oldest first, while there is time and room. A command's processes never wait."""
        trace, until = self._trace, time.monotonic() + _SLICE_SECONDS
        while queue := next(filter(None, self._queues), None):
            oldest = next(iter(queue))
            has_turn = time.monotonic() < until and trace.linker.has_room_for(oldest)
            if not (has_turn or trace.target.launch):
                return
            del queue[oldest]
            yield oldest

    def pass_over(self) -> list[Image]:
        """Gives those that have missed their first turn."""
        missed = list(self._new)
        self._passed_over.update(self._new)
        self._new.clear()
        if self._trace.linker.is_full:
            for image in filter(self._trace.images.is_reported, self._passed_over):
                self._note_crowded_out(image)
            self._crowded_out.update(self._passed_over)
            self._passed_over.clear()
        return missed

    def _note_crowded_out(self, image: Image) -> None:
        other_way = "add --allow-bystanders" if self._trace.target.cgroup else "use --all"
        self._trace.gaps.add(
            f"processes were left without probes while {MOST_LINKED_PROCESSES} had them",
            f"Trace fewer processes, or {other_way}.",
            name=image.comm,
        )
