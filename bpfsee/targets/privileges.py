"""Be root for the tracer alone, and the calling user for everything else."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bpfsee.errors import BpfseeError
from bpfsee.linux import libc, syscall
from bpfsee.targets import caller

_SYS_SETGROUPS = 116


def ensure_root(reason: str) -> None:
    """Return if we are root. `reason` names what needs it, such as "tracing library calls"."""
    if os.geteuid() != 0:
        raise BpfseeError(f"{reason} needs root. Put sudo in front.")


@contextmanager
def as_caller() -> Iterator[None]:
    """Within this, the thread opens and creates files with the calling user's rights.

    Import what you need beforehand: the user may not be able to read bpfsee's own files.
    """
    origin = caller.current()
    if origin.identity is None:
        yield
        return
    own_groups = os.getgroups()
    _set_thread_groups(origin.identity.groups)
    own_umask = os.umask(origin.umask)
    own_gid = libc.setfsgid(origin.identity.gid)
    own_uid = libc.setfsuid(origin.identity.uid)
    try:
        # setfsuid reports no failure, but an invalid ID makes it tell the present one.
        if libc.setfsuid(-1) != ctypes.c_int(origin.identity.uid).value:
            raise BpfseeError(f"can't act as user {origin.identity.uid}, who called sudo.")
        yield
    finally:
        libc.setfsuid(own_uid)
        libc.setfsgid(own_gid)
        os.umask(own_umask)
        _set_thread_groups(own_groups)


def _set_thread_groups(groups: Sequence[int]) -> None:
    # libc's setgroups would change every thread.
    syscall(_SYS_SETGROUPS, len(groups), (ctypes.c_uint * len(groups))(*groups))
