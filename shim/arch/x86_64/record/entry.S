/* Where every patched function leads. Its detour has pushed the address of its `struct patch`.
 *
 * This builds a `struct call` and runs the handler. It restores every register, since a compiler
 * may know which ones a function of the same file leaves alone. The lean entry is for a function
 * of one argument that changes all the registers that it may. */

#define FRAME 120 /* `struct call`, up to `patch` */
#define WIPED 64  /* how much of the handler's dead frame is cleared */

    .macro restore lean
    mov 0(%rsp), %rdi
    mov 48(%rsp), %rax
    .if \lean == 0
    mov 8(%rsp), %rsi
    mov 16(%rsp), %rdx
    mov 24(%rsp), %rcx
    mov 32(%rsp), %r8
    mov 40(%rsp), %r9
    mov 56(%rsp), %r10
    mov 64(%rsp), %r11
    .endif
    .endm

    .macro entry name, lean
    .globl \name
    .hidden \name
    .type \name, @function
    .p2align 4
\name:
    .cfi_startproc
    .cfi_personality 0x1b, on_unwinding
    .cfi_def_cfa_offset 16
    endbr64
    sub $FRAME, %rsp
    .cfi_adjust_cfa_offset FRAME
    mov %rdi, 0(%rsp)
    mov %rbp, 72(%rsp)
    .if \lean == 0
    mov %rsi, 8(%rsp)
    mov %rdx, 16(%rsp)
    mov %rcx, 24(%rsp)
    mov %r8, 32(%rsp)
    mov %r9, 40(%rsp)
    mov %rax, 48(%rsp)
    mov %r10, 56(%rsp)
    mov %r11, 64(%rsp)
    mov %rbx, 80(%rsp)
    mov %r12, 88(%rsp)
    mov %r13, 96(%rsp)
    mov %r14, 104(%rsp)
    mov %r15, 112(%rsp)
    .endif
    mov FRAME(%rsp), %rax
    mov %rsp, %rdi
    sub $8, %rsp
    .cfi_adjust_cfa_offset 8
    call *8(%rax)
    add $8, %rsp
    .cfi_adjust_cfa_offset -8
    test %eax, %eax
    jnz 1f

    /* A block's address that stayed in a dead frame could hide its leak later. */
    .cfi_remember_state
    xor %eax, %eax
    .set offset, 72 /* Above that are only the caller's own registers. */
    .rept WIPED / 8
    mov %rax, -offset(%rsp)
    .set offset, offset + 8
    .endr
    restore \lean
    movq $0, 0(%rsp)
    movq $0, 48(%rsp)
    add $FRAME + 8, %rsp
    .cfi_def_cfa_offset 8
    ret

1:  .cfi_restore_state
    mov FRAME(%rsp), %rax
    mov (%rax), %rax
    mov %rax, FRAME(%rsp)
    restore \lean
    add $FRAME + 8, %rsp
    .cfi_def_cfa_offset 8
    jmp *-8(%rsp) /* A signal leaves the 128 bytes below the stack pointer alone. */
    .cfi_endproc
    .size \name, . - \name
    .endm

    .text
    entry enter_handler, 0
    entry enter_lean_handler, 1

    .section .note.GNU-stack, "", @progbits
