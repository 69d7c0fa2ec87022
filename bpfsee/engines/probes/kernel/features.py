"""What this kernel's uprobes can do, found by trying."""

import ctypes
import errno
import functools
import os
import signal
import struct
from pathlib import Path

from bpfsee.binaries import cache
from bpfsee.engines.probes.kernel import loading
from bpfsee.engines.probes.kernel.btf import boot_id
from bpfsee.engines.probes.kernel.links import Moment, attach_type_of, link_many
from bpfsee.linux import libc

PER_PROBE_VARIABLE = "BPFSEE_PER_PROBE"

_SYS_URETPROBE, _PR_GET_SECCOMP = 335, 21


@functools.cache
def has_multi_links() -> bool:
    """Also False on the first kernels that had them, which bind a link to one thread."""
    if os.environ.get(PER_PROBE_VARIABLE):
        return False
    # The fix for that came with a check of the PID ahead of the path's.
    errors = [_error_of_folder_link(Moment.ENTRY, pid) for pid in (0, -1)]
    return errors == [errno.EBADF, errno.EINVAL]


@functools.cache
def has_paired_links() -> bool:
    return has_multi_links() and _error_of_folder_link(Moment.PAIRED, 0) == errno.EBADF


def has_safe_return_probes() -> bool:
    return cache.cached("returns", boot_id(), lambda: bytes([_seccomp_spares_returns()])) == b"\1"


def _error_of_folder_link(moment: Moment, pid: int) -> int | None:
    program = loading.load(
        "feature", loading.RETURN_ZERO, [0], loading.KPROBE, attach_type_of(moment)
    )
    try:
        os.close(link_many(program, b"/", [(0, 0)], pid, moment))
    except OSError as error:
        return error.errno
    finally:
        os.close(program)
    return None


def _seccomp_spares_returns() -> bool:
    """Return probes make a system call on newer kernels, and on some a seccomp filter sees it."""
    if _dies_of_uretprobe_call(filtered=True):
        return True
    if libc.prctl(_PR_GET_SECCOMP) > 0:  # a container's filter, which may hide that the call exists
        return b"_sys_uretprobe\n" not in Path("/proc/kallsyms").read_bytes()
    return not _dies_of_uretprobe_call(filtered=False)


def _dies_of_uretprobe_call(filtered: bool) -> bool:
    """Made from anywhere but a probe, the call is fatal if it exists and gets through."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    refuse, allow = 0x50001, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, _SYS_URETPROBE)]
    steps += [(give, 0, 0, refuse), (give, 0, 0, allow)]
    rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    pid = os.fork()
    if not pid:
        set_dumpable, set_no_new_privileges, set_seccomp, filter_mode = 4, 38, 22, 2
        libc.prctl(set_dumpable, 0, 0, 0, 0)
        libc.signal(signal.SIGILL, None)
        if filtered:
            libc.prctl(set_no_new_privileges, 1, 0, 0, 0)
            libc.prctl(set_seccomp, filter_mode, struct.pack("HP", 4, ctypes.addressof(rules)))
        libc.syscall(_SYS_URETPROBE)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGILL
