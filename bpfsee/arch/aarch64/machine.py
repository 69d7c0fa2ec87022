"""What AArch64 is called, its numbers in ELF files, its loader, and code to time probes on."""

import enum
import struct

TITLE = "AArch64"
ELF_MACHINE = 183
LOADER = "/lib/ld-linux-aarch64.so.1"  # glibc's
POINTER_BITS = 56  # The CPU ignores the rest of a pointer to data, so programs keep tags there.
# libc's record of a thread ends at the thread pointer, and its variables lie above that.
THREAD_RECORD_IS_BELOW = True
COUNTS_STATIC_CALLS = False  # No test has yet shown exact counts for a static program here.

# For timing probes: a function whose first instruction the kernel emulates, one whose first it must
# single-step, and a driver that calls either.
EMULATED_AT, STEPPED_AT, DRIVER_AT = 0, 8, 16
TIMING_CODE = struct.pack(
    "<10I",
    *(0x14000001, 0xD65F03C0),  # b .+4; ret
    *(0xAA0003E2, 0xD65F03C0),  # mov x2, x0; ret
    # Calls x0, x1 times, and keeps its own return address in x3.
    *(0xAA1E03E3, 0xD63F0000, 0xF1000421, 0x54FFFFC1, 0xAA0303FE, 0xD65F03C0),
)


class RelocationKind(enum.IntEnum):
    ABSOLUTE = 257  # R_AARCH64_ABS64
    GLOB_DAT = 1025
    JUMP_SLOT = 1026
    RELATIVE = 1027
    IRELATIVE = 1032
