"""Whether this process may load BPF programs. Being root is not enough."""

import errno
from contextlib import suppress
from pathlib import Path

from bpfsee.linux import syscall
from bpfsee.processes import caller

_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 21, 38, 39
_NO_COMMAND = 0xFFFF


def obstacle_to_bpf() -> str | None:
    """What keeps root from it, and the next step. None if nothing does."""
    held = int(caller.process_status("self")["CapEff"], 16)
    if not (held >> _CAP_SYS_ADMIN | held >> _CAP_PERFMON & held >> _CAP_BPF) & 1:
        return "root lacks CAP_SYS_ADMIN, which BPF needs. Start a container with --privileged."
    with suppress(FileNotFoundError):
        if Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]:
            return "root of a user namespace can't load BPF. Run bpfsee on the host."
    with suppress(OSError):
        if "[confidentiality]" in Path("/sys/kernel/security/lockdown").read_text():
            return "the kernel is locked down, which forbids BPF. Boot with lockdown=integrity."
    try:
        syscall("bpf", _NO_COMMAND, 0, 0)
    except OSError as error:
        if error.errno != errno.EINVAL:
            return (
                f"the bpf system call is refused: {error.strerror}. Allow it in the seccomp"
                " profile or security policy, or boot a kernel with CONFIG_BPF_SYSCALL."
            )
    return None
