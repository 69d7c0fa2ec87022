"""Data below the stack pointer is a root only if the code at hand can still read it."""

import pytest

from bpfsee.arch.x86_64.code.red_zone import may_be_in_use
from bpfsee.arch.x86_64.registers import Registers

SP, PC = 0x7000_0000, 0x1000


@pytest.mark.parametrize(
    ("code", "others", "expected"),
    [
        ("f390 8b07 39c6 74f8 c3", {}, False),  # spins on [rdi], and returns
        ("0f05 488b442408 c3", {}, False),  # syscall; mov rax, [rsp+8]
        ("0f05 488b4424f8 c3", {}, True),  # syscall; mov rax, [rsp-8]
        ("7401 c3 488b4424f8 c3", {}, True),  # only a branch leads to that
        ("e800000000 488b4424f8 c3", {}, False),  # a call comes first
        ("488b45f8 5d c3", {"rbp": SP}, True),  # mov rax, [rbp-8]
        ("488b45f8 c9 c3", {"rbp": SP + 32}, False),
        ("488b07 c3", {"rdi": SP - 16}, True),  # mov rax, [rdi]
        ("ffe0", {}, True),  # jmp rax
        ("90", {}, True),  # it runs on into unknown code
    ],
)
def test_use(code, others, expected):
    registers = Registers(rip=PC, rsp=SP, **others)
    assert may_be_in_use(registers, bytes.fromhex(code), PC) == expected
