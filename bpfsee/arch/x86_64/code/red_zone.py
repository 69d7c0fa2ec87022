"""Whether a thread has data below its stack pointer, or only what earlier calls left there."""

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register

from bpfsee.arch.x86_64.registers import RED_ZONE_BYTES, Registers

# A call overwrites the red zone, and a return gives it up.
_ENDS = (FlowControl.CALL, FlowControl.INDIRECT_CALL, FlowControl.RETURN, FlowControl.EXCEPTION)
_JUMPS = (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.CONDITIONAL_BRANCH)


def may_be_in_use(registers: Registers, code: bytes, code_address: int) -> bool:
    """Follows every path from the thread's instruction. One that leaves `code` counts as a use."""
    if any(0 < registers.sp - value <= RED_ZONE_BYTES for value in registers.values):
        return True
    decoder = Decoder(64, code)
    pending, seen = [registers.pc], set()
    while pending:
        if (address := pending.pop()) in seen:
            continue
        seen.add(address)
        if not 0 <= address - code_address < len(code):
            return True
        decoder.position, decoder.ip = address - code_address, address
        instruction = decoder.decode()
        flow = instruction.flow_control
        if instruction.is_invalid or flow == FlowControl.INDIRECT_BRANCH:
            return True
        if _reaches_below(instruction, registers):
            return True
        if flow in _JUMPS:
            pending.append(instruction.near_branch_target)
        goes_on = flow not in _ENDS or instruction.mnemonic == Mnemonic.SYSCALL
        if goes_on and flow != FlowControl.UNCONDITIONAL_BRANCH:
            pending.append(instruction.next_ip)
    return False


def _reaches_below(instruction: Instruction, registers: Registers) -> bool:
    if all(instruction.op_kind(each) != OpKind.MEMORY for each in range(instruction.op_count)):
        return False
    offset = (instruction.memory_displacement + (1 << 63)) % (1 << 64) - (1 << 63)
    if instruction.memory_base == Register.RBP:
        return bool(0 < registers.sp - (registers.rbp + offset) <= RED_ZONE_BYTES)
    return instruction.memory_base == Register.RSP and offset < 0
