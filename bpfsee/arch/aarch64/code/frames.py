"""Unwind rules for the code that linkers and the kernel leave without any.

Other such code gets no rule, so a stack that passes through it is shown as cut.
"""

from bpfsee.arch.aarch64.unwinding import LEAF_RULE, SIGNAL_RETURN, Kind
from bpfsee.binaries.elf import Elf

_LINKERS_STUBS = (".plt", ".iplt")
_FIRST_STUB_BYTES = 32  # The one that calls the loader moves the stack pointer.


def infer_rules(elf: Elf, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Rows of an address and its rule."""
    rows: list[tuple[int, int]] = []
    for start, size in filter(None, map(elf.section, _LINKERS_STUBS)):
        first = start + _FIRST_STUB_BYTES * bool(elf.needed)
        if first < start + size:
            rows += [(first, LEAF_RULE), (start + size, Kind.UNKNOWN)]
    for each in elf.exports:
        if each.name == "__kernel_rt_sigreturn":
            rows += _signal_return(each.address)
    for start, end in ranges:  # musl has a handler return to code of its own.
        if (at := elf.read(start, end - start).find(SIGNAL_RETURN)) >= 0:
            rows += _signal_return(start + at)
    return rows


def keeps_frame_pointers(elf: Elf, ranges: list[tuple[int, int]]) -> bool:
    """It makes no difference here: see FRAME_POINTER_RULE."""
    return False


def _signal_return(address: int) -> list[tuple[int, int]]:
    """A walk looks one byte back."""
    return [(address - 1, Kind.SIGNAL), (address + len(SIGNAL_RETURN), Kind.UNKNOWN)]
