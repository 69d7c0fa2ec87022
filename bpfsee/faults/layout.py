"""The structures and numbers of shim/fault/state.h."""

from operator import itemgetter
from types import SimpleNamespace

from bpfsee.layouts import read_layouts

_HEADER = read_layouts("shim", "fault/state.h")
NUMBERS = _HEADER.numbers


def _names(enum: str, prefix: str = "") -> tuple[str, ...]:
    """Returns an enum's members as reports spell them, without the last, which is their count."""
    return tuple(name.removeprefix(prefix).lower() for name in _HEADER.enums[enum])[:-1]


FUNCTIONS = _names("function", "F_")[:-1]  # The system calls that a plan names follow these.
OUTCOMES = tuple(name.replace("_", "-") for name in _names("outcome"))
OWN_CALLS = _names("own_call", "OWN_")
BLIND_SPOTS = _names("blind_spot")
QUIRKS = {name.lower().replace("_", "-"): bit for name, bit in _HEADER.enums["quirk"].items()}

Option = SimpleNamespace(**_HEADER.enums["option"])
Trait = SimpleNamespace(**_HEADER.enums["trait"])
Event, Group, Plan, Program, Rule, Site, Stack, Start, State, Totals = itemgetter(
    "event",
    "group",
    "plan",
    "program",
    "rule",
    "site",
    "recorded_stack",
    "start",
    "state",
    "totals",
)(_HEADER.structs)
