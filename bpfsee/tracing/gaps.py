"""Gathers everything that a trace missed."""

from bpfsee.kernel.shared import Loss
from bpfsee.results.common import Gap, Result

_MOST_NAMES = 8
_NARROW = "Trace fewer processes at once."

LOSSES = {
    Loss.EVENT: ("process events were dropped, as they came too fast", _NARROW),
    Loss.PROCESS: ("processes were not traced, as over 65,536 were alive", _NARROW),
    Loss.THREAD: ("events were dropped, as the kernel couldn't store a new thread", _NARROW),
    Loss.OUTSIDE_NAMESPACE: (
        "events came from processes outside bpfsee's PID namespace",
        "Run bpfsee in the host's PID namespace.",
    ),
    Loss.HOLD: ("threads could not be held, as over 4,096 were waiting", _NARROW),
    Loss.STACK: ("stacks were not recorded, as their table was full", "Raise --max-stacks."),
    Loss.STACK_DEPTH: (
        "stacks were cut to 8 frames, as their table was filling",
        "Raise --max-stacks.",
    ),
    Loss.ROW: ("events were not counted, as their table was full", "Raise --max-rows."),
    Loss.BLOCK: ("blocks were not tracked, as their table was full", "Raise --max-blocks."),
}
SKIPPED = (
    "events were skipped by the kernel, which had preempted a hook",
    "Counts are lower bounds, and some times are too long.",
)


class Gaps:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[int, dict[str, None]]] = {}
        self.is_complete = True

    def add(
        self, cause: str, advice: str, *, name: str = "", count: int = 1, incomplete: bool = True
    ) -> None:
        """Equal causes share a gap, which lists the first few names."""
        total, names = self._entries.get((cause, advice), (0, {}))
        if name and len(names) <= _MOST_NAMES:
            names[name] = None
        self._entries[cause, advice] = total + count, names
        self.is_complete &= not incomplete

    def add_to(self, result: Result) -> None:
        result.complete &= self.is_complete
        for (cause, advice), (count, names) in self._entries.items():
            listed = ", ".join([*names][:_MOST_NAMES] + ["…"] * (len(names) > _MOST_NAMES))
            result.gaps.append(Gap(f"{cause}: {listed}" if listed else cause, count, advice))
