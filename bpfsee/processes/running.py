"""Finds the running processes that a target names, or says why there are none."""

import os
from pathlib import Path

from bpfsee.errors import BpfseeError
from bpfsee.processes import procfs


def check_own_procfs() -> None:
    if os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        raise BpfseeError(
            "/proc shows another PID namespace than bpfsee's. Mount this one's, as"
            " `unshare --mount-proc` does."
        )


def process_of(number: int) -> int:
    """A thread's number stands for its process."""
    pid = int(procfs.status(number, "Tgid") or 0)
    if not pid:
        raise BpfseeError(f"no process {number} (it may have exited). `pgrep NAME` finds a PID.")
    if pid == os.getpid():
        raise BpfseeError(f"process {number} is bpfsee itself.")
    if procfs.live_thread(pid) is None:
        is_zombie = procfs.status(pid, "State").startswith("Z")
        what = "has exited" if is_zombie else "is a kernel thread, and runs no program"
        raise BpfseeError(f"process {number} {what}. `pgrep NAME` finds a PID.")
    return pid


def is_bpfsees(pid: int) -> bool:
    return os.getpid() in (pid, procfs.parent(pid))


def cgroup_mounts() -> list[str]:
    """Where cgroup v2 is mounted."""
    with open("/proc/self/mounts", errors="surrogateescape") as mounts:
        return [fields[1] for fields in map(str.split, mounts) if fields[2] == "cgroup2"]


def cgroup_folder(path: str) -> str:
    """Takes a folder, or a path as /proc/PID/cgroup and systemctl show it."""
    relative = path.removeprefix("0::").lstrip("/")
    for folder in (path, *(os.path.join(root, relative) for root in cgroup_mounts())):
        if os.path.exists(os.path.join(folder, "cgroup.controllers")):
            return _whole_processes(os.path.realpath(folder))
    raise BpfseeError(
        f"{path} is not a cgroup v2 folder. The line that begins with 0:: in /proc/PID/cgroup"
        " names a process's cgroup."
    )


def _whole_processes(folder: str) -> str:
    kind = Path(folder, "cgroup.type")  # the root has none
    if kind.exists() and kind.read_text().startswith("threaded"):
        raise BpfseeError(f"{folder} holds threads, not processes. Name the cgroup above it.")
    return folder
