/* All that the BPF programs know of AArch64. Programs include it as "arch.h", by way of common.h. */

#include "arch/unwinding.h"

/* Members of `struct pt_regs`, as in `ctx->REG_SP`. */
#define REG_PC pc
#define REG_SP sp
#define REG_RESULT regs[0]    /* of a function, and of a system call */
#define REG_SYSCALL syscallno /* the number, which is negative outside a system call */
#define REG_ARG1 regs[0]
#define REG_ARG2 regs[1]
#define REG_ARG3 regs[2]
#define REG_ARG4 regs[3]
#define REG_SYSCALL_ARG1 orig_x0 /* The result takes its first place. */
#define REG_SYSCALL_ARG4 regs[3]

/* The registers that a call must preserve. */
#define PRESERVED_REGISTERS(r)                                                               \
    (r)->regs[19], (r)->regs[20], (r)->regs[21], (r)->regs[22], (r)->regs[23], (r)->regs[24], \
        (r)->regs[25], (r)->regs[26], (r)->regs[27], (r)->regs[28], (r)->regs[29]
#define GENERAL_REGISTERS 31 /* `struct pt_regs` begins with them */
#define SAVED_WORDS 36       /* the part of it that is used */

#define THREAD_POINTER_OFFSET (task_struct__thread + thread_struct__uw)
#define USER_ADDRESS_BITS 52

/* The CPU ignores the top byte of a pointer to data, so an allocator may put a tag there. */
#define untagged(pointer) ((pointer) & ~(0xffULL << 56))

/* Keeps loads and stores from moving past it. BPF has no barrier, but an atomic fetch is one. */
#define in_order()                \
    ({                            \
        u64 fence_ = 0;           \
        add_and_get(&fence_, 0);  \
    })

/* At a probe, the return address is always in x30. */
#define return_address(ctx, word_on_stack) without_signature((ctx)->regs[30])

#define MOST_FRAME_RECORDS 12
#define MOST_SAVED_WORDS 32

static __always_inline u64 saved_return_at(u64 address)
{
    return without_signature(lone_word(address, NULL));
}

/* Whether the call that was made with this stack pointer and return address is still running.
 * The function has saved x30 anywhere in its frame. Mostly the chain of frame pointers leads there. */
static __always_inline bool still_returns_to(struct pt_regs *regs, u64 return_slot, u64 returns_to)
{
    u64 sp = regs->sp, record = regs->regs[29], outermost = 0;
    if (sp >= return_slot)
        return sp == return_slot && without_signature(regs->regs[30]) == returns_to;
#pragma nounroll
    for (int count = 0; count < MOST_FRAME_RECORDS && record - sp < return_slot - sp; count++) {
        outermost = record;
        record = lone_word(record, NULL);
    }
    if (outermost && record >= return_slot)
        return saved_return_at(outermost + 8) == returns_to;
#pragma nounroll
    for (u64 below = 8; below <= 8 * MOST_SAVED_WORDS && below <= return_slot - sp; below += 8)
        if (saved_return_at(return_slot - below) == returns_to)
            return true;
    return false;
}

/* `condition` is a truth table over the four flags, or a `register_test` of code/site.py. */
static __always_inline bool condition_holds(u32 condition, struct pt_regs *ctx)
{
    if (condition >> 30 != 1)
        return condition >> (ctx->pstate >> 28 & 15) & 1;
    u64 value = 0, *saved = (u64 *)bpf_task_pt_regs(bpf_get_current_task_btf());
    if ((condition & 31) < GENERAL_REGISTERS)
        bpf_probe_read_kernel(&value, sizeof value, saved + (condition & 31));
    bool is_zero = !(value >> (condition >> 5 & 63) << (condition >> 11 & 63));
    return is_zero == (condition >> 17 & 1);
}

#define TIF_UPROBE 4
#define TIF_SINGLESTEP 21

static __always_inline u64 thread_flags(void *task)
{
    return *(u64 volatile *)((char *)task + task_struct__thread_info + thread_info__flags);
}

/* Whether a thread is about to hit a breakpoint, has just hit one, or is being stepped past one. */
static __always_inline bool is_at_breakpoint(struct pt_regs *sampled, struct pt_regs *user)
{
    u32 code = 0, uprobe = 0xd42000a0;
    bpf_probe_read_user(&code, sizeof code, (void *)user->pc);
    u64 flags = thread_flags(bpf_get_current_task_btf());
    return code == uprobe || flags & (1 << TIF_UPROBE | 1 << TIF_SINGLESTEP);
}
