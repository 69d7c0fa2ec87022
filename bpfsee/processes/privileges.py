"""Be root for the tracer alone, and the calling user for everything else."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bpfsee.errors import BpfseeError
from bpfsee.linux import libc, syscall
from bpfsee.processes import caller


def ensure_root(reason: str) -> None:
    """Return if we are root. Otherwise run this command line through sudo, and end as it does.

    `reason` names what needs root, such as "tracing library calls". Call this before any file
    is written or input is read, since the command starts over.
    """
    if os.geteuid() == 0:
        return
    if not caller.is_command_line() or caller.HANDOVER_OPTION in sys.argv[1:2]:
        raise BpfseeError(f"{reason} needs root.")
    from bpfsee.processes.sudo import rerun_as_root

    rerun_as_root(reason, sys.argv[1:])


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
    syscall("setgroups", len(groups), (ctypes.c_uint * len(groups))(*groups))
