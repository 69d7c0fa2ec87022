"""AArch64's instructions are told by masks. These words are what GNU as makes of each line."""

import pytest

from bpfsee.arch.aarch64.code.instructions import Control, Instruction
from bpfsee.arch.aarch64.code.raw_calls import numbers_in

AT = 0x10000
# Each has its word, what it does, how far it goes, and whether it can take a probe.
KNOWN = {
    "b .-8": (0x17FFFFFE, Control.JUMP, -8, True),
    "bl .+4096": (0x94000400, Control.CALL, 4096, True),
    "b.ne .-16": (0x54FFFF81, Control.BRANCH, -16, True),
    "cbz w3, .+8": (0x34000043, Control.BRANCH, 8, True),
    "tbnz x0, 40, .-4": (0xB747FFE0, Control.BRANCH, -4, True),
    "br x16": (0xD61F0200, Control.POINTER_JUMP, None, True),
    "blr x2": (0xD63F0040, Control.POINTER_CALL, None, True),
    "ret": (0xD65F03C0, Control.RETURN, None, True),
    "retaa": (0xD65F0BFF, Control.RETURN, None, False),
    "blraaz x1": (0xD63F083F, Control.POINTER_CALL, None, False),
    "svc 0": (0xD4000001, Control.SYSCALL, None, False),
    "brk 1000": (0xD4207D00, Control.TRAP, None, False),
    "udf 0": (0x00000000, Control.TRAP, None, False),
    "paciasp": (0xD503233F, Control.NEXT, None, True),
    "bti c": (0xD503245F, Control.NEXT, None, True),
    "ldaxr w1, [x0]": (0x885FFC01, Control.NEXT, None, False),
    "stlxr w2, w1, [x0]": (0x8802FC01, Control.NEXT, None, False),
    "ldar x0, [x1]": (0xC8DFFC20, Control.NEXT, None, True),
    "ldr x0, .+8": (0x58000040, Control.NEXT, None, False),
    "cpyfp [x0]!, [x1]!, x2!": (0x19010440, Control.NEXT, None, False),
    "stp x29, x30, [sp, -16]!": (0xA9BF7BFD, Control.NEXT, None, True),
}


@pytest.mark.parametrize("text", KNOWN)
def test_what_an_instruction_does(text):
    word, control, distance, can_be_probed = KNOWN[text]
    each = Instruction(AT, word)
    assert (each.control, each.can_be_probed) == (control, can_be_probed)
    assert each.target == (distance and AT + distance)


def test_a_jump_counts_on_one_path_only():
    equal = Instruction(AT, 0x54000040)  # b.eq
    assert (equal.site(taken=True).condition, equal.site(taken=False).condition) == (0xF0F0, 0x0F0F)


def test_the_number_of_a_raw_call():
    constant, variable, call = 0xD2800808, 0xAA0003E8, 0xD4000001  # mov x8, 64; mov x8, x0; svc 0
    code = b"".join(word.to_bytes(4, "little") for word in (constant, call, variable, call))
    assert list(numbers_in(code)) == [64, None]
