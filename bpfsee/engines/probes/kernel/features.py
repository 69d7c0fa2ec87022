"""What this kernel's uprobes can do, found by trying."""

import errno
import functools
import os

from bpfsee.engines.probes.kernel import loading
from bpfsee.engines.probes.kernel.links import ATTACH_UPROBE_MULTI, link_many

PER_PROBE_VARIABLE = "BPFSEE_PER_PROBE"


@functools.cache
def has_multi_links() -> bool:
    """Whether uprobe_multi links work. The first kernels with them bound each to one thread."""
    if os.environ.get(PER_PROBE_VARIABLE):
        return False
    # Kernels with the fix check the PID before the path, so they give another error for -1.
    errors = [_error_of_folder_link(pid) for pid in (0, -1)]
    return errors == [errno.EBADF, errno.EINVAL]


def _error_of_folder_link(pid: int) -> int | None:
    program = loading.load("feature", loading.RETURN_ZERO, [0], loading.KPROBE, ATTACH_UPROBE_MULTI)
    try:
        os.close(link_many(program, b"/", [(0, 0)], pid))
    except OSError as error:
        return error.errno
    finally:
        os.close(program)
    return None
