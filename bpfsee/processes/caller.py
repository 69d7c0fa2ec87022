"""Who started bpfsee, and with what: all that a launched program would have had without it."""

import base64
import os
import pwd
import signal
from contextlib import suppress
from dataclasses import dataclass, field

from bpfsee.errors import UsageError

HANDOVER_OPTION = "--take-over-from"  # marks a bpfsee that was started by bpfsee through sudo

# scripts/bpfsee hands over in these what its shell was started with.
_SCRIPT_ENVIRONMENT = "BPFSEE_CALLER_ENVIRONMENT_"
_SCRIPT_SIGNALS = "BPFSEE_CALLER_SIGNALS"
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
    remember(_observe(_initial_environment(), os.environ.pop(_SCRIPT_SIGNALS, "")))
    # Ignoring SIGCHLD would throw the program's status away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Fill closed standard descriptors, so that no file of ours is mistaken for one.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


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


def _observe(environment: list[str], script_signals: str = "") -> Caller:
    status = process_status("thread-self")
    if script_signals:
        blocked, ignored = map(signals_in, script_signals.split())
    else:
        blocked = signals_in(status["SigBlk"])
        ignored = signals_in(status["SigIgn"]) - _IGNORED_BY_PYTHON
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


def _initial_environment() -> list[str]:
    """The environment as execve gave it, before a shell or Python's locale coercion changed it."""
    pieces: list[str] = []
    while (piece := os.environ.pop(f"{_SCRIPT_ENVIRONMENT}{len(pieces)}", None)) is not None:
        pieces.append(piece)
    if pieces:
        block = base64.b64decode("".join(pieces))
    else:
        with open("/proc/self/environ", "rb") as file:
            block = file.read()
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
