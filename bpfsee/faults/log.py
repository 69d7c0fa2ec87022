"""The file of `--log`: a line for each fault."""

import errno
import os
from contextlib import suppress
from typing import Any

from bpfsee.errors import BpfseeError
from bpfsee.faults import layout
from bpfsee.faults.state import SharedState
from bpfsee.files.destination import File, Stream, open_destination
from bpfsee.quoting import safe
from bpfsee.results.common import Gap

_SHORTENED, _FAILED = layout.OUTCOMES.index("shortened"), layout.OUTCOMES.index("failed")


def open_log(path: str) -> File | Stream:
    try:
        return open_destination(path)
    except BpfseeError as error:
        message = str(error).replace("the report", "the log", 1).replace("with -o.", "with --log.")
        raise BpfseeError(message) from None


def write_log(state: SharedState, destination: File | Stream) -> list[Gap]:
    """A log that can't be written must not cost the report."""
    try:
        with suppress(BrokenPipeError):  # the reader has had enough, as `head` does
            destination.write(b"")
            for events in state.events():
                lines = (_line(event, state) for event in events if event.outcome)
                destination.append("".join(lines).encode())
    except OSError as error:
        return [Gap(f"the log {destination.name} is cut short: {error.strerror}", 0, "")]
    return []


def _line(event: Any, state: SharedState) -> str:
    """No PID and no time, so that two runs with one seed can be compared."""
    if event.outcome == _SHORTENED:
        fault = f"cut {event.asked} -> {event.given}"
    elif event.outcome == _FAILED:
        fault = f"fail {errno.errorcode.get(event.given)}"
    else:
        fault = "quirk"
    function = state.function_name(event.function)
    fd = f"fd={event.fd}" if event.fd >= 0 else "-"
    program = safe(os.fsdecode(event.program))
    return f"{program}\t{event.lineage:x}\t{function}\tnth={event.ordinal}\t{fd}\t{fault}\n"
