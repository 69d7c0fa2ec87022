"""What single instructions mean for a probe."""

from iced_x86 import (
    Code,
    ConditionCode,
    EncodingKind,
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

from bpfsee.arch.x86_64.code.site import ALWAYS, RAX, Site

ARGUMENT_REGISTERS = (Register.RDI, Register.RSI, Register.RDX, Register.RCX)
# In the order of the kernel's `struct pt_regs`.
SAVED_REGISTERS = (
    *(Register.R15, Register.R14, Register.R13, Register.R12, Register.RBP, Register.RBX),
    *(Register.R11, Register.R10, Register.R9, Register.R8, Register.RAX, Register.RCX),
    *(Register.RDX, Register.RSI, Register.RDI),
)
CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)
JUMPS = (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.CONDITIONAL_BRANCH)

_EMULATED = (Code.JMP_REL8_64, Code.JMP_REL32_64, Code.CALL_REL32_64)
_LONGEST_PLAIN_CALL = 6
_READS = (OpAccess.NONE, OpAccess.READ, OpAccess.COND_READ, OpAccess.NO_MEM_ACCESS)
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
_information = InstructionInfoFactory()

_C, _P, _Z, _S, _O = (sum(1 << row for row in range(32) if row >> flag & 1) for flag in range(5))
_TAKEN_WHEN = {
    code: table
    for positive, negative, truth in (
        (ConditionCode.O, ConditionCode.NO, _O),
        (ConditionCode.B, ConditionCode.AE, _C),
        (ConditionCode.E, ConditionCode.NE, _Z),
        (ConditionCode.BE, ConditionCode.A, _C | _Z),
        (ConditionCode.S, ConditionCode.NS, _S),
        (ConditionCode.P, ConditionCode.NP, _P),
        (ConditionCode.L, ConditionCode.GE, _S ^ _O),
        (ConditionCode.LE, ConditionCode.G, _Z | _S ^ _O),
    )
    for code, table in ((positive, truth), (negative, ALWAYS ^ truth))
}


def is_emulated(instruction: Instruction) -> bool:
    """By every supported kernel. Newer ones emulate longer nops too."""
    if instruction.code == Code.PUSH_R64:
        return instruction.len == (1 if instruction.op0_register < Register.R8 else 2)
    if instruction.code == Code.NOPD:
        return instruction.len == 1
    is_branch = instruction.code in _EMULATED or instruction.is_jcc_short_or_near
    return is_branch and not instruction.has_segment_prefix


def can_be_probed(instruction: Instruction) -> bool:
    """The kernel refuses some prefixes, misreads vector encodings, and can't step the rest.

    A refusal is costly: it waits for every held thread.
    """
    is_padded_call = (
        instruction.code == Code.CALL_REL32_64 and instruction.len > _LONGEST_PLAIN_CALL
    )
    return (
        not is_padded_call  # of __tls_get_addr
        and instruction.encoding == EncodingKind.LEGACY
        and instruction.segment_prefix in (Register.NONE, Register.FS, Register.GS)
        and instruction.flow_control not in (FlowControl.INTERRUPT, FlowControl.EXCEPTION)
        and not instruction.has_lock_prefix
        and not instruction.is_privileged
        and not can_take_long(instruction)
    )


def can_take_long(instruction: Instruction) -> bool:
    return instruction.mnemonic == Mnemonic.SYSCALL or instruction.is_string_instruction


def is_atomic(instruction: Instruction) -> bool:
    is_exchange = instruction.mnemonic == Mnemonic.XCHG and instruction.op0_kind == OpKind.MEMORY
    return instruction.has_lock_prefix or is_exchange


def is_padding(instruction: Instruction) -> bool:
    """Between sections it is zeros, which read as `add [rax], al`."""
    operands = (instruction.code, instruction.memory_base, instruction.op1_register)
    is_zeros = operands == (Code.ADD_RM8_R8, Register.RAX, Register.AL)
    return is_zeros or instruction.mnemonic == Mnemonic.NOP


def falls_through(instruction: Instruction) -> bool:
    return instruction.mnemonic != Mnemonic.HLT and instruction.flow_control not in (
        FlowControl.UNCONDITIONAL_BRANCH,
        FlowControl.INDIRECT_BRANCH,
        FlowControl.RETURN,
        FlowControl.INTERRUPT,
        FlowControl.EXCEPTION,
    )


def written_registers(instruction: Instruction) -> set[int]:
    used = _information.info(instruction).used_registers()
    return {RegisterExt.full_register(use.register) for use in used if use.access not in _READS}


def stack_change(instruction: Instruction) -> int | None:
    """What it adds to the stack pointer; None if that isn't a constant."""
    if instruction.mnemonic in (Mnemonic.PUSH, Mnemonic.POP):
        return instruction.stack_pointer_increment
    if Register.RSP not in written_registers(instruction):
        return 0
    if instruction.mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
        amount = signed(instruction.immediate(1))
        return amount if instruction.mnemonic == Mnemonic.ADD else -amount
    return None


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def site_on(instruction: Instruction, return_slot: int, taken: bool | None = None) -> Site:
    """With `taken`, a conditional jump counts only when it goes that way."""
    condition = ALWAYS
    if taken is not None and instruction.is_jcc_short_or_near:
        condition = _TAKEN_WHEN[instruction.condition_code] ^ (0 if taken else ALWAYS)
    address = instruction.ip
    return Site(
        address,
        return_slot,
        condition,
        stepped=not is_emulated(instruction),
        result=RAX,
        to_next=instruction.len,
        to_target=(instruction.near_branch_target or address) - address,
        is_return=instruction.flow_control == FlowControl.RETURN,
    )
