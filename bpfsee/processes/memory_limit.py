"""Explains failures that come from a limit on address space, as `ulimit -v` sets."""

import errno
import resource

_AMPLE_BYTES = 4 << 30
# Python and its libraries report a failed mapping in all these ways.
_SYMPTOMS = (MemoryError, ImportError, SystemError, RuntimeError)


def explanation(error: BaseException | None = None) -> str | None:
    """None unless the limit is low, and the error is one that it can cause."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    is_symptom = isinstance(error, _SYMPTOMS) or getattr(error, "errno", 0) == errno.ENOMEM
    if not 0 <= limit < _AMPLE_BYTES or (error and not is_symptom):
        return None
    return (
        f"out of memory: `ulimit -v` allows {limit >> 20:,} MiB, and tracing can need 1,024."
        " To limit the command alone, trace `prlimit --as=BYTES COMMAND`."
    )
