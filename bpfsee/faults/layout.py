"""The mirror of shim/state.h. A test compares every offset and number."""

from ctypes import Structure, c_char, c_int32, c_uint16, c_uint32, c_uint64
from enum import IntFlag

from bpfsee.faults import catalog
from bpfsee.results.fault import REASONS

MAX_GROUPS, MAX_RULES, MAX_SITES, MAX_STACKS, MAX_PIDS = 256, 4096, 32768, 4, 16384
MAX_STARTS, SHARDS, GLOBS_SIZE, STACK_TEXT, NAME_SIZE = 256, 4, 4096, 8192, 244
ALWAYS = 1 << 32
OUTCOMES = (*catalog.OUTCOMES, *REASONS)
OWN_CALLS = ("fstat", "fstatfs", "fcntl", "getsockopt", "ioctl", "poll", "kill", "madvise")


class Option(IntFlag):
    ALL_FDS = 1
    SMALL_PIPE_WRITES = 2
    SURVEY = 4  # record every site
    TRIAL = 8  # leave no core, and die with bpfsee
    FIND_OUTPUT = 16  # record the first write to a full stdout
    UNCOUNTED = 32  # only the rules at sites matter, so other calls can pass at once
    ONE_CALL = 64  # and there is just one rule, for one call


class Trait(IntFlag):
    ON_FILE = 1
    ON_PIPE = 2
    ON_SOCKET = 4
    ON_STDERR = 8
    CAN_SHORTEN = 16
    FOR_WRITING = 32
    CANNOT_FAIL = 64


def _all(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rule(Structure):
    _fields_ = (
        *_all(c_uint64, "first last chance"),
        *_all(c_uint32, "error size"),
        ("fired", c_uint64),
    )


class Group(Structure):
    _fields_ = (
        *_all(c_uint64, "site last hits owner"),
        *_all(c_uint32, "function first_rule rules has_stack"),
    )


class Plan(Structure):
    _fields_ = (
        *_all(c_uint64, "size seed short_chance log_capacity watched shortened"),
        *_all(c_uint32, "quirks options groups"),
        ("parent", c_int32),
        *_all(c_char * GLOBS_SIZE, "paths processes skipped_processes"),
    )


class Totals(Structure):
    _fields_ = (
        *_all(c_uint64, "child_signals logged log_holes"),
        ("own_calls", c_uint64 * len(OWN_CALLS)),
        *_all(c_uint32, "over doomed"),
        *_all(c_uint32, "command_loaded images skipped_images pids pids_dropped forks_under_way"),
        *_all(c_uint32, "starts_unrecorded stacks sites sites_dropped partly_junked output_found"),
    )


class Start(Structure):
    _fields_ = (("lineage", c_uint64), ("passed_on", c_uint32), ("path", c_char * NAME_SIZE))


class Stack(Structure):
    _fields_ = (
        *_all(c_uint32, "function error"),
        ("fd", c_int32),
        ("subject", c_char * 1024),
        ("text", c_char * STACK_TEXT),
    )


class Site(Structure):
    _fields_ = (*_all(c_uint64, "id hits largest"), *_all(c_uint32, "function traits"))


class Event(Structure):
    _fields_ = (
        *_all(c_uint64, "lineage ordinal asked given"),
        ("fd", c_int32),
        *_all(c_uint16, "function outcome"),
        ("program", c_char * 16),
    )


class State(Structure):
    """The log's events follow it."""

    _fields_ = (
        ("plan", Plan),
        ("totals", Totals),
        ("groups", Group * MAX_GROUPS),
        ("counts", c_uint64 * (SHARDS * len(catalog.FUNCTIONS) * len(OUTCOMES))),
        ("rules", Rule * MAX_RULES),
        ("starts", Start * MAX_STARTS),
        ("stacks", Stack * MAX_STACKS),
        ("pids", c_int32 * MAX_PIDS),
        ("sites", Site * MAX_SITES),
        ("site_index", c_uint32 * (2 * MAX_SITES)),
    )
