"""What x86-64 is called, its numbers in ELF files, and its loader."""

import enum

TITLE = "x86-64"
ELF_MACHINE = 62
LOADER = "/lib64/ld-linux-x86-64.so.2"  # glibc's


class RelocationKind(enum.IntEnum):
    ABSOLUTE = 1  # R_X86_64_64
    GLOB_DAT = 6
    JUMP_SLOT = 7
    RELATIVE = 8
    IRELATIVE = 37
