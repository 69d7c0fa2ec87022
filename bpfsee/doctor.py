"""Tries what each command needs of this machine, and names the fix for what is missing."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from bpfsee import arch
from bpfsee.binaries import elfutils
from bpfsee.engines.probes.kernel.bcc import load_bcc
from bpfsee.engines.probes.kernel.btf import kernel_offsets
from bpfsee.engines.probes.kernel.features import has_multi_links
from bpfsee.errors import BpfseeError
from bpfsee.linux import unattached_mount
from bpfsee.processes import caller
from bpfsee.processes.bpf_rights import obstacle_to_bpf
from bpfsee.processes.follower.client import Follower
from bpfsee.processes.follower.server import Settings
from bpfsee.processes.launch import Child, Launch
from bpfsee.processes.running import cgroup_mounts
from bpfsee.processes.sudo import own_command

State = Literal["ok", "limited", "failed", "not tried"]

_CAP_SYS_PTRACE = 19
_TRIAL_SECONDS = 300  # an emulated guest needs minutes


@dataclass(frozen=True)
class Finding:
    check: str
    state: State
    detail: str


@dataclass(frozen=True)
class _Check:
    name: str
    attempt: Callable[[], str]  # says what works, or raises with the fix
    needs: tuple[str, ...] = ()
    on_failure: State = "failed"


def examine() -> Iterator[Finding]:
    passed: set[str] = set()
    for check in _CHECKS:
        if missing := [name for name in check.needs if name not in passed]:
            yield Finding(check.name, "not tried", f"needs {missing[0]}")
            continue
        try:
            detail = check.attempt()
        except (BpfseeError, OSError) as error:
            yield Finding(check.name, check.on_failure, " ".join(str(error).split()))
        else:
            passed.add(check.name)
            yield Finding(check.name, "ok", detail)


def _cpu() -> str:
    arch.require_support()
    return f"{arch.machine.TITLE}, Linux {os.uname().release}"


def _elfutils() -> str:
    elfutils.function("dwarf_begin", ctypes.c_void_p)
    return "libdw and libelf load"


def _bcc() -> str:
    bcc = load_bcc()
    return f"{bcc.__version__} in {bcc.__path__[0]}"


def _root() -> str:
    if os.geteuid() == 0:
        return "yes"
    if shutil.which("sudo"):
        raise BpfseeError("attaching will ask sudo for it. `sudo bpfsee doctor` checks the rest.")
    raise BpfseeError("attaching needs it, and sudo is not installed. Run bpfsee as root.")


def _privileges() -> str:
    if obstacle := obstacle_to_bpf():
        raise BpfseeError(obstacle)
    if not int(caller.process_status("self")["CapEff"], 16) >> _CAP_SYS_PTRACE & 1:
        raise BpfseeError("root lacks CAP_SYS_PTRACE. Start a container with --privileged.")
    return "enough to load BPF programs"


def _btf() -> str:
    kernel_offsets(["task_struct__mm"])
    return "the kernel describes its types, so no headers are needed"


def _syscalls(engine: str = "probes") -> str:
    rows = _trial("syscalls", engine)["syscalls"]
    needs = "CONFIG_BPF_EVENTS" if engine == "probes" else "CONFIG_SECCOMP_FILTER"
    return _counted(rows, "system calls", f"The kernel needs {needs}.")


def _calls(engine: str = "probes") -> str:
    if engine == "probes" and not os.path.exists("/sys/bus/event_source/devices/uprobe"):
        raise BpfseeError("no uprobes. Mount /sys, or boot a kernel with CONFIG_UPROBE_EVENTS.")
    rows = _trial("calls", engine)["functions"]
    return _counted(rows, "library calls", "Try again where /bin/cat is linked with glibc.")


def _leaks(engine: str = "probes") -> str:
    result = _trial("leaks", engine)
    if unscanned := result["totals"]["unknown"]["blocks"]:
        causes = "; ".join(f"{gap['cause']}: {gap['advice']}" for gap in result["gaps"])
        raise BpfseeError(f"{unscanned} blocks were not scanned. {causes}")
    return f"followed {result['allocations']} allocations of a trial command"


def _fault() -> str:
    rows = _trial("fault")["functions"]
    return _counted(rows, "calls under the shim", "Try again where /bin/cat is linked with glibc.")


def _fast_attach() -> str:
    if not has_multi_links():
        raise BpfseeError("probes attach one by one, which is slow. Linux 6.10 has uprobe_multi.")
    return "uprobe_multi links work"


def _private_copies() -> str:
    try:
        os.close(unattached_mount("tmpfs"))
    except OSError as error:
        raise BpfseeError(
            f"no private copy of libc can be made ({error.strerror}), so each process of a command"
            " takes longer to start. Allow fsopen and fsmount in the container's profile."
        ) from None
    return "a command can have its own copy of libc"


def _ptrace() -> str:
    with (
        Child(Launch(("/bin/cat",), foreground=False)) as child,
        contextlib.closing(Follower(Settings(limit_ns=0, exit_limit_ns=None))) as follower,
    ):
        if error := follower.follow(child.pid, is_whole=True):
            raise BpfseeError(
                f"{error}, so a command can't wait for its probes, or be paused for the leak scan."
                " kernel.yama.ptrace_scope must be under 3, and seccomp must allow ptrace."
            )
    return "a command can be followed, and paused for the leak scan"


def _cgroups() -> str:
    if mounted := cgroup_mounts():
        return f"version 2 is at {mounted[0]}"
    raise BpfseeError("--cgroup needs version 2. Run `mount -t cgroup2 none FOLDER`.")


def _trial(subcommand: str, engine: str | None = None) -> dict[str, Any]:
    """The result of the real subcommand on a small program."""
    environment = {name: value for name, value in os.environ.items() if name != "SUDO_UID"}
    options = ["--engine", engine] if engine else []
    with tempfile.TemporaryDirectory(prefix="bpfsee-") as folder:
        report = Path(folder, "result.json")
        try:
            ran = subprocess.run(
                [*own_command(), subcommand, *options, "-o", report, "--", "/bin/cat"],
                input=b"trial",
                capture_output=True,
                env=environment,
                timeout=_TRIAL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise BpfseeError(f"`bpfsee {subcommand} -- cat` hangs.") from None
        if (ran.returncode, ran.stdout) != (0, b"trial"):
            said = ran.stderr.decode(errors="replace")[-1000:].removeprefix("bpfsee: ")
            raise BpfseeError(said or f"`bpfsee {subcommand} -- cat` gave status {ran.returncode}.")
        result: dict[str, Any] = json.loads(report.read_bytes())
    return result


def _counted(rows: list[dict[str, Any]], what: str, fix: str) -> str:
    if count := sum(row["calls"] for row in rows):
        return f"counted {count} {what} of a trial command"
    raise BpfseeError(f"counted no {what} of a trial command. {fix}")


_TRACING = ("root", "privileges", "BCC", "BTF", "elfutils")
_CHECKS = (
    _Check("CPU", _cpu),
    _Check("elfutils", _elfutils),
    _Check("BCC", _bcc, ("CPU",)),
    _Check("BTF", _btf, ("BCC",)),
    _Check("root", _root, on_failure="limited"),
    _Check("privileges", _privileges, ("root",)),
    _Check("fast attach", _fast_attach, _TRACING, "limited"),
    _Check("private copies", _private_copies, ("root",), "limited"),
    _Check("ptrace", _ptrace, ("CPU", "root"), "limited"),
    _Check("cgroups", _cgroups, on_failure="limited"),
    _Check("calls", _calls, _TRACING),
    _Check("syscalls", _syscalls, _TRACING),
    _Check("leaks", _leaks, _TRACING),
    _Check("calls, no root", partial(_calls, "preload"), ("CPU", "elfutils")),
    _Check("syscalls, no root", partial(_syscalls, "ptrace"), ("CPU",)),
    _Check("leaks, no root", partial(_leaks, "preload"), ("CPU", "elfutils")),
    _Check("fault", _fault, ("CPU",)),
)
