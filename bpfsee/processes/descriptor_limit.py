"""Keeps descriptors in reserve, so that a trace can always go on and write its report."""

import errno
import os
import resource

from bpfsee.errors import BpfseeError

_LEAST_LIMIT = 192
_RESERVED = 48


def check_descriptor_limit() -> None:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit < _LEAST_LIMIT:
        raise BpfseeError(
            f"tracing needs {_LEAST_LIMIT} open files, and the hard limit is {limit}. "
            "Raise it with `ulimit -n`."
        )


def require_spare_descriptors(share: float = 1) -> None:
    """Raises OSError. What is merely useful asks for a smaller `share` of the limit."""
    lowest_free = os.open("/", os.O_PATH)
    os.close(lowest_free)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if lowest_free >= (limit - _RESERVED) * share:
        raise OSError(errno.EMFILE, f"The limit of {limit:,} open files is near: raise `ulimit -n`")
