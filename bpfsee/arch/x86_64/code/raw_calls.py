"""Finds the system calls that code makes with an instruction of its own."""

from collections.abc import Iterator

from iced_x86 import Code, Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register

OPCODE = b"\x0f\x05"
_LEAD_IN = 160  # Decoding that starts inside an instruction falls into step well within this.
_SET_UP = 10  # how many instructions before the call may load its number
_NUMBER_REGISTERS = (Register.EAX, Register.RAX)
_IMMEDIATES = (OpKind.IMMEDIATE32, OpKind.IMMEDIATE32TO64, OpKind.IMMEDIATE64)


def numbers_in(code: bytes) -> Iterator[int | None]:
    """Gives the number of each such call, or None if it is a variable.

    The opcode also occurs inside other instructions, and in tables among the code.
    """
    at = code.find(OPCODE)
    while at >= 0:
        *before, last = Decoder(64, code[max(at - _LEAD_IN, 0) : at + len(OPCODE)])
        set_up = before[-_SET_UP:]
        if last.code == Code.SYSCALL and last.len == len(OPCODE) and all(set_up):
            yield from _number_from(set_up)
        at = code.find(OPCODE, at + 1)


def _number_from(set_up: list[Instruction]) -> Iterator[int | None]:
    for each in reversed(set_up):
        if each.flow_control not in (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH):
            return
        if each.op0_kind == OpKind.REGISTER and each.op0_register in _NUMBER_REGISTERS:
            if each.mnemonic == Mnemonic.XOR and each.op1_register == each.op0_register:
                yield 0
            elif each.mnemonic in (Mnemonic.MOV, Mnemonic.MOVSXD):
                yield each.immediate(1) if each.op1_kind in _IMMEDIATES else None
            return
