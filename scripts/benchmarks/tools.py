"""How to run a command under bpfsee, and under each of its peers."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.running import Command, Sample, background, run

BPFSEE = [sys.executable, "-I", "-m", "bpfsee"]
# Only these peers need tracefs, and they get it in a mount namespace of their own.
_TRACEFS = [
    "unshare",
    "-m",
    "sh",
    "-c",
    'mount -t tracefs none /sys/kernel/tracing; exec "$@"',
    "-",
]
_SYSCOUNT = [*_TRACEFS, "stdbuf", "-oL", "syscount", "-L", "-p"]

_MALLOC_SCRIPT = """
uprobe:LIBC:malloc { @size[tid] = arg0; }
uretprobe:LIBC:malloc { @block[pid, retval] = @size[tid]; @stack[pid, retval] = ustack; }
uprobe:LIBC:free { delete(@block[pid, arg0]); delete(@stack[pid, arg0]); }
"""
_SYSCALL_SCRIPT = """
tracepoint:raw_syscalls:sys_enter /pid == cpid/ { @began[tid] = nsecs; }
tracepoint:raw_syscalls:sys_exit /pid == cpid/ { @ns[args->id] = stats(nsecs - @began[tid]); }
"""

Tool = Callable[[Command], Sample]


def build(name: str, scratch: Path) -> Path:
    source = Path(__file__).with_name(f"{name}.c")
    run(["gcc", "-O2", "-g", "-Wall", "-Werror", "-o", scratch / name, source])
    return scratch / name


def prefixed(*prefix: str | Path) -> Tool:
    return lambda command: run([*prefix, *command])


def tools(scratch: Path) -> dict[str, Tool]:
    libc, strlen = run([build("events", scratch)]).output.split()
    # Peers' uprobes go on a copy, so that no other process pays for them.
    (scratch / "private").mkdir()
    copy = Path(shutil.copy(libc, scratch / "private"))

    def bpfsee(*arguments: str) -> Tool:
        return prefixed(*BPFSEE, *arguments, "--")

    def bpftrace(script: str) -> Tool:
        def trace(command: Command) -> Sample:
            line = shlex.join(["env", f"LD_LIBRARY_PATH={copy.parent}", *map(str, command)])
            (scratch / "traced").write_text(f"exec {line}\n")
            program = ["-e", script.replace("LIBC", str(copy)), "-c", f"/bin/sh {scratch}/traced"]
            return run([*_TRACEFS, "bpftrace", "--unsafe", *program])

        return trace

    return {
        "untraced": prefixed(),
        "bpfsee calls": bpfsee("calls"),
        "bpfsee calls --count-only": bpfsee("calls", "--count-only"),
        "bpfsee calls --sample": bpfsee("calls", "--sample"),
        "ltrace -c": prefixed("ltrace", "-f", "-c", "-e", "*@*", "-o", os.devnull),
        "uftrace": prefixed("uftrace", "record", "--force", "--nest-libcall", "-d", scratch / "uf"),
        "bpftrace, one uprobe": bpftrace(f"uprobe:LIBC:{strlen} {{ @calls = count(); }}"),
        "bpfsee syscalls": bpfsee("syscalls"),
        "bpfsee syscalls --count-only": bpfsee("syscalls", "--count-only"),
        "bpfsee syscalls --by fd": bpfsee("syscalls", "--by", "fd"),
        "bpfsee syscalls --stacks": bpfsee("syscalls", "--stacks"),
        "syscount -L": _syscount,
        "bpftrace, syscalls": bpftrace(_SYSCALL_SCRIPT),
        "perf trace -s": prefixed(*_TRACEFS, "perf", "trace", "-s", "-o", os.devnull, "--"),
        "strace -c": prefixed("strace", "-f", "-c", "-o", os.devnull),
        "beside bpfsee syscalls": _beside(BPFSEE, ["syscalls", "-p"], b"tracing"),
        "beside syscount -L": _beside(_SYSCOUNT, [], b"Tracing"),
        "bpfsee leaks": bpfsee("leaks"),
        "bpftrace, malloc": bpftrace(_MALLOC_SCRIPT),
        "valgrind": prefixed("valgrind", "-q", "--leak-check=full", "--trace-children=yes"),
        "heaptrack": prefixed("heaptrack", "-o", scratch / "heaptrack"),
        "LeakSanitizer": prefixed("env", "LD_PRELOAD=liblsan.so.0", "LSAN_OPTIONS=exitcode=0"),
        "bpfsee fault": bpfsee("fault", "--fail", "write:nth=4000000000"),
        "fiu-run -x": prefixed("fiu-run", "-x"),
    }


def _syscount(command: Command) -> Sample:
    """It can only attach, so the command stops itself first."""
    with contextlib.ExitStack() as tracer:

        def attach(parent: int) -> None:
            while not (child := Path(f"/proc/{parent}/task/{parent}/children").read_text()):
                time.sleep(0.001)
            pid = int(child)
            while Path(f"/proc/{pid}/stat").read_text().split()[2] != "T":
                time.sleep(0.001)
            tracer.enter_context(background([*_SYSCOUNT, str(pid)], b"Tracing"))
            os.kill(pid, signal.SIGCONT)

        return run(["sh", "-c", 'kill -STOP $$; exec "$@"', "-", *command], attach)


def _beside(tracer: list[str], arguments: list[str], ready: bytes) -> Tool:
    """The command is a bystander, while another process is traced."""

    def measure(command: Command) -> Sample:
        with (
            background(["sleep", "600"]) as pid,
            background([*tracer, *arguments, str(pid)], ready),
        ):
            return run(command)

    return measure
