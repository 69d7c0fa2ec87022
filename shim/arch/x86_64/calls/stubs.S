/* The stubs that calls.h describes, and the quick way through a call.
 *
 * Only r10 and r11 are free here. Others are kept in the 128 bytes below the stack pointer, which a
 * signal leaves alone. No vector register is touched. */
#include "stubs.h"

/* DWARF's codes, for unwind rules that have no directive. */
#define CFA_IS 0x0f
#define SAVED_AT 0x10
#define VALUE_IS 0x16
#define RSP 7
#define R11 11
#define RIP 16
#define CONTENT_OF(register) (0x70 + register)
#define OP_CONST1S 0x09
#define OP_DUP 0x12
#define OP_AND 0x1a
#define OP_PLUS 0x22
#define OP_PLUS_UCONST 0x23
#define OP_DEREF_SIZE 0x94

    .macro function name
    .globl \name
    .hidden \name
    .type \name, @function
    .p2align 4
\name:
    .cfi_startproc
    .endm

    .macro end name
    .cfi_endproc
    .size \name, . - \name
    .endm

/* A frame that takes no room on the stack. Unwinders tell frames apart by their bases, so this one
 * claims to be a word larger, and gives its caller's stack pointer by a rule of its own. */
    .macro empty_frame
    .cfi_escape CFA_IS, 2, CONTENT_OF(RSP), 8
    .cfi_escape VALUE_IS, RSP, 2, CONTENT_OF(RSP), 0
    .endm

    .macro take_target
    lea functions(%rip), %rcx
    add %r11d, %r11d
    mov (%rcx,%r11,8), %r11
    mov -8(%rsp), %rax
    mov -16(%rsp), %rcx
    .endm

    .text
function entry_stubs
    .set number, 0
    .rept MAX_FUNCTIONS
    mov $number, %r11d
    .byte 0xe9 /* a jump of a fixed size, which keeps the assembler quick */
    .long go_in - . - 4
    .fill STUB_BYTES - 11, 1, 0xcc
    .set number, number + 1
    .endr
end entry_stubs

/* r11 is the function's number. */
function go_in
    mov %rax, -8(%rsp)
    mov %rcx, -16(%rsp)
    mov (%rsp), %r10
    imul $SITE_MULTIPLIER, %r10d, %eax
    shr $32 - SITE_BUCKET_BITS, %eax
    lea site_buckets(%rip), %rcx
    movzwl (%rcx,%rax,2), %eax
    lea sites(%rip), %rcx
1:  add %eax, %eax /* From here on, eax is twice the site's number. */
    cmp %r10, (%rcx,%rax,8)
    jne 3f
    cmp %r11w, SITE_FUNCTION(%rcx,%rax,8)
    jne 3f

    mov self@gottpoff(%rip), %r10
    mov process(%rip), %rcx
    cmp %fs:8(%r10), %rcx
    jne 4f
    mov %fs:(%r10), %r10
    mov THREAD_QUICK_ROWS(%r10,%rax,2), %ecx
    test %ecx, %ecx
    jz 4f
    cmpq $0, THREAD_QUICK_ROW(%r10)
    jne 4f
    mov %rsi, -24(%rsp)
    mov state(%rip), %rsi
    incq (%rsi,%rcx,8)
    add %rdx, ROW_BYTES(%rsi,%rcx,8)
    lea sites(%rip), %rsi
    cmpb $SITE_COUNTED, SITE_KIND(%rsi,%rax,8)
    mov -24(%rsp), %rsi
    jne 2f
    mov %rsp, THREAD_LATEST_SLOT(%r10)
    mov %rcx, THREAD_QUICK_ROW(%r10)
    lea return_stubs(%rip), %r10
    lea (%r10,%rax,8), %r10
    take_target
    add $8, %rsp
    .cfi_adjust_cfa_offset -8
    jmp *%r10
    .cfi_adjust_cfa_offset 8

2:  take_target
    jmp *%r11

3:  test %eax, %eax
    jz 4f
    movzwl SITE_NEXT(%rcx,%rax,8), %eax
    jmp 1b

4:  mov -8(%rsp), %rax
    mov -16(%rsp), %rcx
    sub $72, %rsp /* a `struct entering` */
    .cfi_adjust_cfa_offset 72
    mov %rdi, 0(%rsp)
    mov %rsi, 8(%rsp)
    mov %rdx, 16(%rsp)
    mov %rcx, 24(%rsp)
    mov %r8, 32(%rsp)
    mov %r9, 40(%rsp)
    mov %rax, 48(%rsp)
    mov %rbp, 56(%rsp)
    mov %rsp, %rdi
    mov %r11d, %esi
    call begin_call
    mov %rax, %r10
    mov 0(%rsp), %rdi
    mov 8(%rsp), %rsi
    mov 16(%rsp), %rdx
    mov 24(%rsp), %rcx
    mov 32(%rsp), %r8
    mov 40(%rsp), %r9
    mov 48(%rsp), %rax
    mov 64(%rsp), %r11
    add $72, %rsp
    .cfi_adjust_cfa_offset -72
    test %r10, %r10
    jz 5f
    add $8, %rsp
    .cfi_adjust_cfa_offset -8
    jmp *%r10
    .cfi_adjust_cfa_offset 8
5:  jmp *%r11
end go_in

/* Each calls r11 in the place of its site's call. Its return address is the first field of its
 * site, and the unwind rule finds that as the `lea` does: by the distance that is in it. */
function return_stubs
    empty_frame
    .cfi_escape SAVED_AT, RIP, 13, CONTENT_OF(RIP), 0, OP_CONST1S, -STUB_BYTES & 0xff, OP_AND, OP_PLUS_UCONST, 6, OP_DUP, OP_DEREF_SIZE, 4, OP_PLUS, OP_PLUS_UCONST, 4
    .set number, 0
    .rept RETURN_STUBS
    call *%r11
    lea sites + number * STUB_BYTES(%rip), %r11
    .byte 0xe9
    .long come_back - . - 4
    int3
    .set number, number + 1
    .endr
end return_stubs

/* r11 is the site. The result is in rax, rdx and registers that aren't touched. */
function come_back
    .cfi_remember_state
    empty_frame
    .cfi_escape SAVED_AT, RIP, 2, CONTENT_OF(R11), 0
    push (%r11)
    .cfi_restore_state
    mov self@gottpoff(%rip), %r10
    mov %fs:(%r10), %r10
    test %r10, %r10
    jz 1f
    cmp %rsp, THREAD_LATEST_SLOT(%r10)
    jne 2f
    movq $0, THREAD_QUICK_ROW(%r10)
1:  ret

2:  mov %rsp, %rdi
    mov %rax, %rsi
    sub $24, %rsp
    .cfi_adjust_cfa_offset 24
    mov %rax, (%rsp)
    mov %rdx, 8(%rsp)
    call end_call
    mov (%rsp), %rax
    mov 8(%rsp), %rdx
    add $24, %rsp
    .cfi_adjust_cfa_offset -24
    ret
end come_back

    .section .note.GNU-stack, "", @progbits
