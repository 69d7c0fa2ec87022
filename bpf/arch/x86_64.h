/* All that the BPF programs know of x86-64. Programs include it as "arch.h", by way of common.h. */

#include "arch/unwinding.h"

/* Members of `struct pt_regs`, as in `ctx->REG_SP`. */
#define REG_PC ip
#define REG_SP sp
#define REG_RESULT ax       /* of a function, and of a system call */
#define REG_SYSCALL orig_ax /* the number, which is negative outside a system call */
#define REG_ARG1 di         /* functions and system calls agree on the first three arguments */
#define REG_ARG2 si
#define REG_ARG3 dx
#define REG_ARG4 cx /* of a function */
#define REG_SYSCALL_ARG1 di
#define REG_SYSCALL_ARG4 r10

/* The registers that a call must preserve. */
#define PRESERVED_REGISTERS(r) (r)->bx, (r)->bp, (r)->r12, (r)->r13, (r)->r14, (r)->r15
#define GENERAL_REGISTERS 15 /* `struct pt_regs` begins with them */
#define SAVED_WORDS 21       /* its size */

#define THREAD_POINTER_OFFSET (task_struct__thread + thread_struct__fsbase)
#define USER_ADDRESS_BITS 57

/* Keeps the compiler from moving loads and stores past it. The CPU itself doesn't. */
#define in_order() asm volatile("" ::: "memory")

#define untagged(pointer) (pointer)

/* At a probe, the return address is on the stack. */
#define return_address(ctx, word_on_stack) (word_on_stack)

/* Whether the call that put this return address into this slot is still running. */
static __always_inline bool still_returns_to(struct pt_regs *regs, u64 return_slot, u64 returns_to)
{
    return lone_word(return_slot, NULL) == returns_to;
}

/* `condition` is a truth table over the flags that jumps test: C, P, Z, S and O from bit 0. */
static __always_inline bool condition_holds(u32 condition, struct pt_regs *ctx)
{
    u64 flags = ctx->flags;
    return condition >> ((flags & 1) | (flags >> 1 & 2) | (flags >> 4 & 12) | (flags >> 7 & 16)) & 1;
}

/* Whether a thread is about to hit a breakpoint, has just hit one, or is being stepped past one.
 * `sampled` are the registers that a timer interrupted, which may be the kernel's. */
static __always_inline bool is_at_breakpoint(struct pt_regs *sampled, struct pt_regs *user)
{
    u8 code[2] = {}, int3 = 0xcc;
    bpf_probe_read_user(code, sizeof code, (void *)user->ip - 1);
    bool is_in_exception = !(sampled->cs & 3) && (s64)user->orig_ax < 0;
    return code[1] == int3 || (code[0] == int3 && is_in_exception) || user->flags & 0x100;
}
