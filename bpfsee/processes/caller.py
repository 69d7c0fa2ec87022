"""Who started bpfsee, and with what: all that a launched program would have had without it."""

import base64
import os
import pwd
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from bpfsee.errors import UsageError

HANDOVER_OPTION = "--take-over-from"  # marks a bpfsee that was started by bpfsee through sudo

_SCRIPT_OPTION = "--started-with"  # scripts/handover.sh puts this first, with a descriptor
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}


@dataclass(frozen=True)
class Identity:
    uid: int
    gid: int
    groups: tuple[int, ...]


@dataclass(frozen=True)
class Caller:
    environment: list[str]  # NAME=VALUE entries, in order, with any duplicates
    descriptors: list[int]
    ignored_signals: list[int]
    blocked_signals: list[int]
    umask: int
    identity: Identity | None = None  # None: the same as bpfsee's
    limits: list[tuple[int, int, int]] = field(default_factory=list)  # resource, soft, hard
    sudo_environment: bool = False  # the environment is the one that sudo made for root
    echoing_pid: int | None = None  # a process whose signals only repeat what has come already


_remembered: Caller | None = None


def current() -> Caller:
    """The command line's caller; for a library user, this process as it is now."""
    return _remembered or _observe([f"{name}={value}" for name, value in os.environ.items()])


def is_command_line() -> bool:
    return _remembered is not None


def remember(caller: Caller) -> None:
    global _remembered
    _remembered = caller


def capture() -> None:
    """Record what the `bpfsee` command was started with. Call it before anything is opened."""
    if sys.argv[1:2] == [_SCRIPT_OPTION]:
        remember(_from_script(sys.argv[2:3]))
        del sys.argv[1:3]
    else:
        with open("/proc/self/environ", "rb") as file:  # Python's locale coercion changes its own
            environment = _entries(file.read())
        remember(_observe(environment))
    for descriptor in current().descriptors:  # they are for the program, and not for our helpers
        os.set_inheritable(descriptor, descriptor <= 2)
    # Ignoring SIGCHLD would throw the program's status away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Fill closed standard descriptors, so that no file of ours is mistaken for one.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def release(descriptors: Iterable[int]) -> None:
    """Closes bpfsee's copies of inherited descriptors, now that the program has its own.

    Otherwise the other end of a pipe would not notice when the program closes it. Terminals and
    stderr stay, since bpfsee still has to speak. A report that goes elsewhere has its own copy.
    """
    released = {each for each in descriptors if each != 2 and not os.isatty(each)}
    for descriptor in released:
        if descriptor > 2:
            os.close(descriptor)
        else:
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, descriptor)
            os.close(nothing)
    remember(replace(current(), descriptors=sorted(set(current().descriptors) - released)))


def variables_of(entries: Sequence[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for name, equals, value in (entry.partition("=") for entry in entries):
        if name and equals:
            variables.setdefault(name, value)  # as getenv has it, the first one counts
    return variables


def identity_of(user: str) -> Identity:
    """Look up a --user value, which is a name or a number."""
    with suppress(KeyError, ValueError, OverflowError):
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
        return Identity(entry.pw_uid, entry.pw_gid, tuple(groups))
    raise UsageError(f"no user {user!r}. `getent passwd` lists the users.")


def process_status(pid: int | str) -> dict[str, str]:
    """The fields of /proc/PID/status."""
    with open(f"/proc/{pid}/status", encoding="latin-1", newline="\n") as lines:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def signals_in(mask: str) -> set[int]:
    """The signals of a hexadecimal mask from /proc/PID/status."""
    return {number for number in signal.valid_signals() if int(mask, 16) >> (number - 1) & 1}


def open_descriptors() -> list[int]:
    # The listing has its own descriptor in it, which is closed by the time of the second look.
    listed = os.listdir("/proc/self/fd")
    return [int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")]


def _observe(environment: list[str], ignored_before_python: Iterable[int] = ()) -> Caller:
    status = process_status("thread-self")
    blocked = signals_in(status["SigBlk"])
    ignored = (signals_in(status["SigIgn"]) - _IGNORED_BY_PYTHON).union(ignored_before_python)
    inherited = []
    for descriptor in open_descriptors():
        with suppress(OSError):  # another thread may have closed it
            if os.get_inheritable(descriptor):
                inherited.append(descriptor)
    sudo_user = _sudo_user()
    return Caller(
        environment,
        inherited,
        sorted(ignored),
        sorted(blocked),
        int(status["Umask"], 8),
        identity=sudo_user,
        sudo_environment=sudo_user is not None,
    )


def _from_script(descriptor: Sequence[str]) -> Caller:
    """The descriptor gives the shell's ignored signals, and then its environment in base64."""
    try:
        with open(int(descriptor[0]), "rb") as file:
            mask, _, block = file.read().partition(b" ")
        ignored, environment = signals_in(mask.decode()), _entries(base64.b64decode(block))
    except (IndexError, ValueError, OverflowError, OSError):
        raise UsageError(f"{_SCRIPT_OPTION} is for bpfsee's own use.") from None
    environment = _with_locale_put_back(environment)
    os.environ.clear()
    os.environ.update(variables_of(environment))
    return _observe(environment, ignored & _IGNORED_BY_PYTHON)


def _with_locale_put_back(environment: list[str]) -> list[str]:
    """Undoes the script's first line. `env` changes a variable in place, and appends a new one,
    so the caller had LC_ALL only if it comes before the variable that holds its value."""
    saved = next((each for each in environment if each.startswith("BPFSEE_LC_ALL=")), None)
    if saved is None:
        return environment
    place = environment.index(saved)
    before = [saved.removeprefix("BPFSEE_") if e == "LC_ALL=C" else e for e in environment[:place]]
    return before + [entry for entry in environment[place + 1 :] if entry != "LC_ALL=C"]


def _entries(block: bytes) -> list[str]:
    return [os.fsdecode(entry) for entry in block.split(b"\0")[:-1]]


def _sudo_user() -> Identity | None:
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() != 0 or not uid.isdecimal() or int(uid) == 0:
        return None
    try:
        known = identity_of(uid)
    except UsageError:  # a container may have no entry for the user
        known = Identity(int(uid), int(uid), ())
    return Identity(known.uid, int(gid) if gid.isdecimal() else known.gid, known.groups)
