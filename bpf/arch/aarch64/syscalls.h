/* What AArch64's system calls look like from inside the kernel. */

#include "common.h"
#include "../shim/syscalls/records.h"
#include "../shim/arch/aarch64/syscall_numbers.h"

#define TIF_32BIT 22
#define ARM_SIGRETURN 119
#define ARM_RT_SIGRETURN 173

static __always_inline struct pt_regs *registers_of(void *task)
{
    return (struct pt_regs *)bpf_task_pt_regs(task);
}

static __always_inline u32 number_in(struct pt_regs *regs)
{
    return regs->syscallno;
}

/* Until there is a result, its register holds the first argument. */
static __always_inline bool has_no_result(struct pt_regs *regs)
{
    return regs->regs[0] == regs->orig_x0;
}

/* By the time that a signal is delivered, the kernel has put the first argument back. */
static __always_inline s32 interruption_of(struct pt_regs *regs, s32 error_at_exit)
{
    return error_at_exit;
}

/* The follower makes no calls of its own here. */
static __always_inline bool is_injected(struct pt_regs *regs)
{
    return false;
}

static __always_inline bool is_32_bit(void *task)
{
    return thread_flags(task) >> TIF_32BIT & 1;
}

static __always_inline u64 identify(void *task, u32 nr)
{
    return identify_call(nr, is_32_bit(task), 0);
}

static __always_inline bool is_exec(u32 nr)
{
    return nr == SYS_EXECVE || nr == SYS_EXECVEAT;
}

static __always_inline u32 sigreturn_number(void *task, bool has_siginfo)
{
    return !is_32_bit(task) ? SYS_RT_SIGRETURN : has_siginfo ? ARM_RT_SIGRETURN : ARM_SIGRETURN;
}

/* Arguments are numbered from 1. */
static __always_inline u64 argument_of(struct pt_regs *regs, u64 what, u32 number)
{
    u64 first = __builtin_offsetof(struct pt_regs, orig_x0);
    u64 value = kernel_field(u64, regs, number == 1 ? first : 8 * (number - 1));
    return variant_of(what) ? (u32)value : value;
}
