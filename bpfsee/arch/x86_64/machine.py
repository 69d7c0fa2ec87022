"""What x86-64 is called, its numbers in ELF files, its loader, and code to time probes on."""

import enum

TITLE = "x86-64"
ELF_MACHINE = 62
LOADER = "/lib64/ld-linux-x86-64.so.2"  # glibc's
POINTER_BITS = 64  # There are no tags.
# libc's record of a thread begins at the thread pointer, and its variables lie below that.
THREAD_RECORD_IS_BELOW = False
COUNTS_STATIC_CALLS = True

# For timing probes: a function whose first instruction the kernel emulates, one whose first it must
# single-step, and a driver that calls either.
EMULATED_AT, STEPPED_AT, DRIVER_AT = 0, 8, 16
TIMING_CODE = bytes.fromhex(
    "53 5b c3 cccccccccc"  # push rbx; pop rbx; ret
    "48 89 f8 c3 cccccccc"  # mov rax, rdi; ret
    # Calls rdi, rsi times.
    "53 55 50 48 89 fb 48 89 f5 ff d3 48 ff cd 75 f9 58 5d 5b c3"
)


class RelocationKind(enum.IntEnum):
    ABSOLUTE = 1  # R_X86_64_64
    GLOB_DAT = 6
    JUMP_SLOT = 7
    RELATIVE = 8
    IRELATIVE = 37
