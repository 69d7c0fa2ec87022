/* Where every patched function leads. Its detour has put the address of its `struct patch` in x16.
 *
 * This builds a `struct call` and runs the handler. It restores every register but x16 and x17,
 * since a compiler may know which ones a function of the same file leaves alone. The lean entry is
 * for a function of one argument that changes all the registers that it may. */

#define FRAME 256 /* a `struct call` */
#define RESULT 224
#define PATCH 232
#define RECORD 240
#define WIPED 160 /* how much of the handler's dead frame is cleared */

    .macro scratch pair, single
    \single x1, [sp, 8]
    \pair x2, x3, [sp, 16]
    \pair x4, x5, [sp, 32]
    \pair x6, x7, [sp, 48]
    \pair x8, x9, [sp, 64]
    \pair x10, x11, [sp, 80]
    \pair x12, x13, [sp, 96]
    \pair x14, x15, [sp, 112]
    \single x18, [sp, 128]
    .endm

    .macro entry name, lean
    .globl \name
    .hidden \name
    .type \name, %function
    .p2align 4
\name:
    .cfi_startproc
    .cfi_personality 0x1b, on_unwinding
    sub sp, sp, FRAME
    .cfi_def_cfa_offset FRAME
    stp x29, x30, [sp, RECORD]
    .cfi_offset x29, -16
    .cfi_offset x30, -8
    add x29, sp, RECORD
    str x0, [sp]
    str x16, [sp, PATCH]
    .if \lean == 0
    scratch stp, str
    stp x19, x20, [sp, 144]
    stp x21, x22, [sp, 160]
    stp x23, x24, [sp, 176]
    stp x25, x26, [sp, 192]
    stp x27, x28, [sp, 208]
    .endif
    ldr x16, [x16, 8]
    mov x0, sp
    blr x16

    mov w17, w0 /* JUMP_ON or RETURN */
    ldr x0, [sp, RESULT]
    cbz w17, 1f
    ldr x0, [sp]
1:  ldr x16, [sp, PATCH]
    ldr x16, [x16]
    .if \lean == 0
    scratch ldp, ldr
    .endif

    /* A block's address that stayed in a dead frame could hide its leak later. */
    .set offset, -WIPED
    .rept (WIPED + RECORD) / 16
    stp xzr, xzr, [sp, offset]
    .set offset, offset + 16
    .endr
    ldp x29, x30, [sp, RECORD]
    .cfi_restore x29
    .cfi_restore x30
    add sp, sp, FRAME
    .cfi_def_cfa_offset 0
    cbnz w17, 2f
    ret
2:  br x16
    .cfi_endproc
    .size \name, . - \name
    .endm

    .text
    entry enter_handler, 0
    entry enter_lean_handler, 1

    .section .note.GNU-stack, "", %progbits
