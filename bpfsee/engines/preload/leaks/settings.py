"""Tells the recorder of leaks what to do. The command waits for this, so it imports little."""

from bpfsee.analysis.leaks.allocator_names import FUNCTIONS, PREFIXED_MALLOCS, PREFIXES, Arguments
from bpfsee.analysis.leaks.options import LeaksOptions
from bpfsee.engines.preload.arena import Arena
from bpfsee.layouts import read_layouts

LAYOUTS = read_layouts("shim", "record/state.h", "record/leaks/state.h")
NUMBERS = LAYOUTS.numbers

_SANITIZERS_MALLOC = "__interceptor_malloc"


def write_settings(arena: Arena, options: LeaksOptions) -> None:
    settings = arena.recorder_state(LAYOUTS.structs["settings"])
    settings.scans = options.scan
    arena.state.max_stacks = min(options.max_stacks, arena.state.max_stacks)
    names = sorted([*FUNCTIONS, _SANITIZERS_MALLOC])
    settings.entry_point_count = len(names)
    for entry, name in zip(settings.entry_points, names, strict=False):
        entry.name, entry.flags = name.encode(), _flags_of(name)
        entry.size, entry.count, entry.old, entry.result_at = FUNCTIONS.get(name) or Arguments(
            old=1
        )


def _flags_of(name: str) -> int:
    if name == _SANITIZERS_MALLOC:
        return NUMBERS["ENTRY_MARKS_SANITIZER"]
    return (
        NUMBERS["ENTRY_FREES"] * (FUNCTIONS[name] is None)
        | NUMBERS["ENTRY_ZEROES"] * ("calloc" in name or "zalloc" in name)
        | NUMBERS["ENTRY_IS_STANDARD"] * (not name.startswith((*PREFIXES, "_Z")))
        | NUMBERS["ENTRY_MARKS_ALLOCATOR"] * (name == "malloc" or name in PREFIXED_MALLOCS)
    )
