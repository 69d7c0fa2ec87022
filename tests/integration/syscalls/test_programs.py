"""What older kernels ask of the BPF programs, and newer ones don't check."""

import struct

import pytest

from bpfsee.analysis.syscalls.options import SyscallsOptions
from bpfsee.engines.probes.kernel.compiler import compile_source
from bpfsee.engines.probes.kernel.shared import Scope
from bpfsee.engines.probes.syscalls.collector import SyscallsCollector
from bpfsee.processes.target import Target

pytestmark = pytest.mark.kernel

FRAME_POINTER, MOVE, ADD_CONSTANT, LOAD_WIDE, PSEUDO_FUNC = 10, 0xBF, 0x07, 0x18, 4
EVERYTHING = dict.fromkeys(("by_fd", "by_path", "by_thread", "stacks", "histogram"), True)


def stack_bytes(compiled, name):
    """Of a function and the callbacks below it, each rounded up as Linux 6.1 does."""
    own, below, copies = 1, 0, set()
    for opcode, registers, offset, value in struct.iter_unpack("<BBhi", compiled.functions[name]):
        target, source = registers & 15, registers >> 4
        if opcode == LOAD_WIDE and source == PSEUDO_FUNC:
            below = max(below, stack_bytes(compiled, compiled.callbacks[value]))
        elif opcode == MOVE and source == FRAME_POINTER:
            copies.add(target)
        elif opcode == ADD_CONSTANT and target in copies:
            own = max(own, -value)
            copies.remove(target)
        elif FRAME_POINTER in (target, source):
            own = max(own, -offset)
    return -(-own // 32) * 32 + below


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["slow", "everything"])
def test_each_program_fits_one_stack_with_its_callbacks(options):
    """Since Linux 6.13, each callback has a stack of its own."""
    collector = SyscallsCollector(SyscallsOptions(slower_than=1, **options), Target(cgroup="/"))
    compiled = compile_source(collector.source, {**collector.defines(), "SCOPE": Scope.CGROUP})
    sizes = {name: stack_bytes(compiled, name) for name in compiled.functions}
    assert max(sizes.values()) <= 512, str(sizes)
