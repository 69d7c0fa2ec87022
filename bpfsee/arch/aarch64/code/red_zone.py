"""Whether a thread has data below its stack pointer."""

from bpfsee.arch.aarch64.registers import Registers


def may_be_in_use(registers: Registers, code: bytes, code_address: int) -> bool:
    """It never has: Linux gives AArch64 no red zone."""
    return False
