/* What x86's system calls look like from inside the kernel. */

#include "common.h"
#include "../shim/syscalls/records.h"
#include "../shim/arch/x86_64/syscall_numbers.h"

#define TS_COMPAT 2
#define NR_RT_SIGRETURN 15
#define NR_EXECVE 59
#define NR_EXECVEAT 322
#define I386_SIGRETURN 119
#define I386_RT_SIGRETURN 173

#define REGISTER(name) __builtin_offsetof(struct pt_regs, name)

static __always_inline struct pt_regs *registers_of(void *task)
{
    return (struct pt_regs *)bpf_task_pt_regs(task);
}

static __always_inline u32 number_in(struct pt_regs *regs)
{
    return regs->orig_ax;
}

static __always_inline bool has_no_result(struct pt_regs *regs)
{
    return regs->ax == -ENOSYS;
}

/* The error of the call that a signal has interrupted. The follower may have changed it. */
static __always_inline s32 interruption_of(struct pt_regs *regs, s32 error_at_exit)
{
    return -regs->ax;
}

/* Whether the follower has the thread make this call. */
static __always_inline bool is_injected(struct pt_regs *regs)
{
    return regs->orig_ax >> 32 == INJECTED;
}

/* This goes by how the present call was made, since a 64-bit program can use `int 0x80` too. */
static __always_inline bool is_i386(void *task)
{
    return typed_field(u32, task, task_struct__thread_info + thread_info__status) & TS_COMPAT;
}

static __always_inline u64 identify(void *task, u32 nr)
{
    return is_i386(task) ? identify_call(nr, true, registers_of(task)->bx) : nr;
}

static __always_inline bool is_exec(u32 nr)
{
    return nr == NR_EXECVE || nr == NR_EXECVEAT;
}

static __always_inline u32 sigreturn_number(void *task, bool has_siginfo)
{
    return !is_i386(task) ? NR_RT_SIGRETURN : has_siginfo ? I386_RT_SIGRETURN : I386_SIGRETURN;
}

/* Arguments are numbered from 1. */
static __always_inline u64 argument_of(struct pt_regs *regs, u64 what, u32 number)
{
    /* Each hex digit says how many words into `struct pt_regs` an argument is. */
    const u32 x86_64 = 0x897cde, i386 = 0x4edcb5;
    u32 variant = variant_of(what), at = number - 1;
    if (has_argument_array(what))
        return (u32)user_word((u32)typed_field(u64, regs, REGISTER(cx)) + 4 * at);
    if (!variant && !at)
        return typed_field(u64, regs, REGISTER(di));
    u64 value = kernel_field(u64, regs, 8 * ((variant ? i386 : x86_64) >> 4 * at & 15));
    return variant ? (u32)value : value;
}
