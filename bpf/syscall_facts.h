/* What the kernel side knows of each system call, on any architecture. */

#define EPERM 1
#define EINTR 4
#define ENOSYS 38
#define MAX_ERRNO 4095

#include "arch/syscalls.h"

#define SIG_IGN 1
#define SA_SIGINFO 4
#define SA_RESTART 0x10000000
#define PF_EXITING 4

/* Each program that names subjects has its own scratch space, as they can preempt one another. */
enum program { PROGRAM_ENTER, PROGRAM_LEAVE, PROGRAM_EXEC, PROGRAM_REPORT, PROGRAMS };

BPF_ARRAY(roles, struct role, ROLE_SLOTS);

static __always_inline bool is_exiting(void *task)
{
    return typed_field(u32, task, task_struct__flags) & PF_EXITING;
}

static __always_inline bool is_in_call(struct pt_regs *regs)
{
    return (s32)number_in(regs) >= 0 && has_no_result(regs);
}

static __always_inline struct role *role_of(u64 what)
{
    int slot = role_slot_of(what);
    return roles.lookup(&slot);
}

static __always_inline bool is_chosen(u64 what)
{
    struct role *role = role_of(what);
    return role && role->is_chosen;
}

static __always_inline bool is_fork(u64 what)
{
    struct role *role = role_of(what);
    return role && role->is_fork;
}

/* The result of such a call is the interrupted code's register, and never an error of its own. */
static __always_inline bool is_sigreturn(u64 what)
{
    struct role *role = role_of(what);
    return role && role->is_sigreturn;
}

/* A try fails only when another thread has just raised the maximum, so few are ever needed. */
static __always_inline void raise_to(u64 *maximum, u64 value)
{
#pragma nounroll
    for (int tries = 0; tries < 4; tries++) {
        u64 before = *(volatile u64 *)maximum;
        if (before >= value)
            break;
        __sync_val_compare_and_swap(maximum, before, value);
    }
}
