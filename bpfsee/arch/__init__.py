"""All knowledge of a CPU. Each architecture is one folder, which gives the modules in MODULES.

Other code says `from bpfsee.arch import machine`, and gets this machine's. The BPF side is
bpf/arch/NAME.h, and the libraries' side is shim/arch/NAME/.
"""

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

from bpfsee.errors import BpfseeError

# What other code calls each module, and where it is in the folder.
MODULES = {
    "machine": "machine",  # its name, its numbers in ELF files, and its loader
    "registers": "registers",  # a thread's registers, as ptrace and core files give them
    "syscalls": "syscalls",  # the numbers and names of the system calls of each of its ABIs
    "unwinding": "unwinding",  # the rules that lead from a frame to its caller
    "inference": "code.frames",  # such rules for code that has none
    "raw_calls": "code.raw_calls",  # the system calls that code makes without libc
    "red_zone": "code.red_zone",  # whether a thread has data below its stack pointer
    "sites": "code.site",  # what describes a place for a probe
    "planner": "code.planner",  # chooses those places
}
SUPPORTED = ("x86_64", "aarch64")

_CPU = os.uname().machine
# On other CPUs the package must still import, since saved results are reported anywhere.
NAME = _CPU if _CPU in SUPPORTED else SUPPORTED[0]

if TYPE_CHECKING:
    from bpfsee.arch.x86_64 import machine, registers, syscalls, unwinding
    from bpfsee.arch.x86_64.code import frames as inference
    from bpfsee.arch.x86_64.code import planner, raw_calls, red_zone
    from bpfsee.arch.x86_64.code import site as sites

    __all__ = [
        "inference",
        "machine",
        "planner",
        "raw_calls",
        "red_zone",
        "registers",
        "sites",
        "syscalls",
        "unwinding",
    ]
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in MODULES:
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{NAME}.{MODULES[name]}")


def require_support() -> None:
    """Call it before running or reading a process."""
    if _CPU not in SUPPORTED:
        raise BpfseeError(
            f"watching a program needs an x86-64 or AArch64 CPU, and this one is {_CPU}."
            " Only `bpfsee report` and `bpfsee diff` work here."
        )


def syscall_numbers() -> dict[str, int]:
    """This CPU's system calls by name, also if it isn't supported."""
    name = {"aarch64": "arm64", "ppc64le": "powerpc64", "i686": "i386", "armv7l": "arm"}
    table = name.get(_CPU, _CPU)
    numbers: dict[str, int] = getattr(
        importlib.import_module(f"system_calls.tables.{table}"), f"syscalls_{table}"
    )
    return numbers
