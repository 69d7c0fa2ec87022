"""How the report explains each way in which the kernel side can drop something."""

from bpfsee.engines.probes.kernel.shared import Loss

_NARROW = "Trace fewer processes at once."

LOSSES = {
    Loss.EVENT: ("process events were dropped, as they came too fast", _NARROW),
    Loss.PROCESS: ("processes were not traced, as over 65,536 were alive", _NARROW),
    Loss.THREAD: ("events were dropped, as the kernel couldn't store a new thread", _NARROW),
    Loss.OUTSIDE_NAMESPACE: (
        "events came from processes outside bpfsee's PID namespace",
        "Run bpfsee in the host's PID namespace.",
    ),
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
