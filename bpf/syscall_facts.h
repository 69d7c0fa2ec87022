/* What x86's system calls look like from inside the kernel. */

#include "common.h"

#define EPERM 1
#define EINTR 4
#define ENOSYS 38
#define ERESTARTSYS 512
#define ERESTARTNOINTR 513
#define ERESTARTNOHAND 514
#define ERESTART_RESTARTBLOCK 516
#define MAX_ERRNO 4095

#define SIG_IGN 1
#define SA_SIGINFO 4
#define SA_RESTART 0x10000000
#define TS_COMPAT 2
#define PF_EXITING 4

#define NR_RT_SIGRETURN 15
#define NR_EXECVE 59
#define NR_EXECVEAT 322
#define I386_SOCKETCALL 102
#define I386_IPC 117
#define I386_SIGRETURN 119
#define I386_RT_SIGRETURN 173

/* Each that names descriptors has its own scratch space: they can preempt one another. */
enum program { PROGRAM_ENTER, PROGRAM_LEAVE, PROGRAM_REPORT, PROGRAMS };

/* Arguments are numbered from 1; 0 stands for none. See collectors/syscalls/roles.py. */
struct role {
    u8 is_chosen;
    u8 is_fork;
    u8 is_sigreturn;
    u8 kind;
    u8 descriptor;
    u8 destination; /* of a call that copies from `descriptor` */
    u8 flags_argument;
    u8 unused;
    u32 flag;
};

BPF_ARRAY(roles, struct role, ROLE_SLOTS);

static __always_inline struct pt_regs *registers_of(void *task)
{
    return (struct pt_regs *)bpf_task_pt_regs(task);
}

/* By the way in which this call was made: a 64-bit program can use `int 0x80` too. */
static __always_inline bool is_i386(void *task)
{
    return typed_field(u32, task, task_struct__thread_info + thread_info__status) & TS_COMPAT;
}

static __always_inline bool is_exiting(void *task)
{
    return typed_field(u32, task, task_struct__flags) & PF_EXITING;
}

static __always_inline bool is_in_call(struct pt_regs *regs)
{
    return (s32)regs->orig_ax >= 0 && regs->ax == -ENOSYS;
}

static __always_inline bool is_restart(u64 error)
{
    return (error >= ERESTARTSYS && error <= ERESTARTNOHAND) || error == ERESTART_RESTARTBLOCK;
}

/* The number, under a variant: 0 for x86_64 and x32, and for i386, 1 plus the operation that
 * socketcall or ipc was asked for. */
static __always_inline u64 identify(void *task, u32 nr)
{
    if (!is_i386(task))
        return nr;
    u64 operation = 0;
    if (nr == I386_SOCKETCALL || nr == I386_IPC)
        operation = (u16)registers_of(task)->bx;
    return nr | (1 + (operation < OPERATIONS ? operation : 0)) << VARIANT_SHIFT;
}

static __always_inline u32 variant_of(u64 what)
{
    return what >> VARIANT_SHIFT & 0xff;
}

/* As `Syscall.slot` in collectors/syscalls/names.py. */
static __always_inline struct role *role_of(u64 what)
{
    u32 variant = variant_of(what), nr = what, block = !!variant;
    if (variant > 1) {
        nr = (nr == I386_IPC ? OPERATIONS : 0) + variant - 1;
        block = 3;
    } else if (!variant && nr & X32_BIT) {
        nr -= X32_BIT;
        block = 2;
    }
    int slot = nr < BLOCK_SLOTS ? block * BLOCK_SLOTS + nr : ROLE_SLOTS - 1;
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

/* Its result is the interrupted code's register, and no error of its own. */
static __always_inline bool is_sigreturn(u64 what)
{
    struct role *role = role_of(what);
    return role && role->is_sigreturn;
}
