"""Python reads a shared header as the compiler does."""

import ctypes
import subprocess

import pytest

from bpfsee.layouts import read_layouts
from bpfsee.sources import source_dir

# Each entry is the arguments of a call of read_layouts in the package.
SHARED = [
    ("shim", "record/state.h", "record/leaks/state.h"),
    ("shim", "syscalls/types.h", "syscalls/records.h", "arch/x86_64/syscall_numbers.h"),
    ("shim", "syscalls/types.h", "syscalls/records.h", "syscalls/exchange.h"),
    ("shim", "syscalls/types.h", "ptrace/troubles.h", "ptrace/walk_layout.h"),
    ("shim", "fault/state.h"),
    ("shim", "record/calls/counts.h"),
]


@pytest.mark.parametrize("arguments", SHARED, ids=lambda arguments: arguments[-1])
def test_python_and_the_compiler_agree(arguments):
    layouts = read_layouts(*arguments)
    facts = dict(layouts.numbers)
    for tag, struct in layouts.structs.items():
        facts[f"sizeof(struct {tag})"] = ctypes.sizeof(struct)
        for name, _ in struct._fields_:
            facts[f"__builtin_offsetof(struct {tag}, {name})"] = getattr(struct, name).offset
    lines = [f'#include "{source_dir(arguments[0]) / header}"' for header in arguments[1:]]
    lines += [f'_Static_assert(({fact}) == {n}ull, "{fact}");' for fact, n in facts.items()]
    command = ["gcc", "-fsyntax-only", f"-iquote{source_dir(arguments[0])}", "-xc", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert compiled.stderr == "" and layouts.structs
