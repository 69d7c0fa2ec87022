"""The runtimes that generate code, and the flags that let their stacks be walked and named."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from bpfsee.binaries.modules import MappedCode


class Runtime(NamedTuple):
    name: str
    file_name: re.Pattern[str]  # of its program or library
    for_names: str  # advice
    for_frame_pointers: str = ""  # a flag, if its code keeps none by default
    has_live_map: bool = True  # Its map grows with its code, and is no list of one moment.
    # Without its flag it generates no code, and stacks show only this function of its interpreter.
    interpreter: str = ""


_RUNTIMES = (
    Runtime(
        "Node",
        re.compile(r"(lib)?node(js)?[\d.-]*(\.so.*)?"),
        "Run node with --perf-basic-prof --interpreted-frames-native-stack.",
        interpreter="Builtins_InterpreterEntryTrampoline",
    ),
    Runtime(
        "Java",
        re.compile(r"libjvm\.so"),
        "Run `jcmd PID Compiler.perfmap` just before the trace ends, or java with"
        " -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit.",
        for_frame_pointers="-XX:+PreserveFramePointer",
        has_live_map=False,
    ),
    Runtime(
        "Python",
        re.compile(r"(lib)?python3\.(1[2-9]|[2-9]\d)\w*(\.so.*)?"),
        "Run python with -X perf, or set PYTHONPERFSUPPORT=1.",
        interpreter="_PyEval_EvalFrameDefault",
    ),
)


def runtime_of(code: Iterable[MappedCode]) -> Runtime | None:
    return next(filter(None, (runtime_in(each.module.elf.name) for each in code)), None)


@functools.lru_cache(maxsize=4096)
def runtime_in(file_name: str) -> Runtime | None:
    return next((each for each in _RUNTIMES if each.file_name.fullmatch(file_name)), None)
