"""The file of `--log`: a line for each fault."""

import errno
import os
from typing import TYPE_CHECKING

from bpfsee.errors import BpfseeError
from bpfsee.faults import catalog, layout
from bpfsee.faults.state import SharedState
from bpfsee.quoting import safe
from bpfsee.reporters.destination import open_destination

if TYPE_CHECKING:
    from bpfsee.reporters.destination import File, Stream

_SHORTENED, _FAILED = layout.OUTCOMES.index("shortened"), layout.OUTCOMES.index("failed")


def open_log(path: str) -> "File | Stream":
    try:
        return open_destination(path)
    except BpfseeError as error:
        message = str(error).replace("the report", "the log", 1).replace("with -o.", "with --log.")
        raise BpfseeError(message) from None


def write_log(state: SharedState, destination: "File | Stream") -> None:
    destination.write(b"")
    for events in state.events():
        destination.append("".join(_line(event) for event in events if event.outcome).encode())


def _line(event: layout.Event) -> str:
    """No PID and no time, so that two runs with one seed can be compared."""
    if event.outcome == _SHORTENED:
        fault = f"cut {event.asked} -> {event.given}"
    elif event.outcome == _FAILED:
        fault = f"fail {errno.errorcode.get(event.given)}"
    else:
        fault = "quirk"
    function = catalog.NAMES[event.function % len(catalog.NAMES)]
    fd = f"fd={event.fd}" if event.fd >= 0 else "-"
    program = safe(os.fsdecode(event.program))
    return f"{program}\t{event.lineage:x}\t{function}\tnth={event.ordinal}\t{fd}\t{fault}\n"
