/* All that the BPF programs know of x86-64. Programs include it as "arch.h", by way of common.h. */

#include "stack_window.h"

struct pt_regs {
    u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
    u64 orig_ax, ip, cs, flags, sp, ss;
};

/* Members of `struct pt_regs`, as in `ctx->REG_SP`. */
#define REG_PC ip
#define REG_SP sp
#define REG_RESULT ax       /* of a function, and of a system call */
#define REG_SYSCALL orig_ax /* the number, which is negative outside a system call */
#define REG_ARG1 di         /* functions and system calls agree on the first three arguments */
#define REG_ARG2 si
#define REG_ARG3 dx
#define REG_ARG4 cx /* of a function */

/* The registers that a call must preserve. */
#define PRESERVED_REGISTERS(r) (r)->bx, (r)->bp, (r)->r12, (r)->r13, (r)->r14, (r)->r15
#define GENERAL_REGISTERS 15 /* `struct pt_regs` begins with them */

#define THREAD_POINTER_OFFSET (task_struct__thread + thread_struct__fsbase)
#define USER_ADDRESS_BITS 57

/* Keeps the compiler from moving loads and stores past it. The CPU itself doesn't. */
#define in_order() asm volatile("" ::: "memory")

/* The five flags that conditional jumps test, as a number: C, P, Z, S and O from bit 0. */
static __always_inline u64 jump_flags(struct pt_regs *regs)
{
    u64 flags = regs->flags;
    return (flags & 1) | (flags >> 1 & 2) | (flags >> 4 & 12) | (flags >> 7 & 16);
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

/* Unwinding, by the rules of bpfsee/arch/x86_64/unwinding.py. */

enum rule_kind { UNKNOWN, RSP, RBP, OUTERMOST, SIGNAL, PLT, RBX, REALIGNED };

#define kind_of(rule) ((rule) & 7)

struct walk_registers {
    u64 pc; /* inside the instruction: a return address less one */
    u64 sp, bp, bx;
    u64 bp_saved_at; /* Few frames need rbp, so it is fetched only for them. */
};

/* For a thread that the kernel has interrupted, or that is in a system call. */
static __always_inline void take_interrupted(struct walk_registers *r, struct pt_regs *saved)
{
    *r = (struct walk_registers){saved->ip, saved->sp, saved->bp, saved->bx};
    if ((s64)saved->orig_ax >= 0)
        r->pc--; /* The system call may be its function's last instruction. */
}

/* For the caller of a probed function, whose return address lies at `return_slot`. */
static __always_inline void take_callers(struct walk_registers *r, struct pt_regs *ctx,
                                         u64 return_slot, u64 returns_to)
{
    *r = (struct walk_registers){returns_to - 1, return_slot + 8, ctx->bp, ctx->bx};
}

static __always_inline void fetch_bp(struct walk_registers *r, struct stack_window *w, void *task)
{
    if (r->bp_saved_at)
        r->bp = stack_word(w, r->bp_saved_at, task);
    r->bp_saved_at = 0;
}

/* As `generated_code_rule` in unwinding.py. `following` is the code after the instruction. */
static __always_inline u64 generated_code_rule(struct walk_registers *r, u64 following,
                                               struct stack_window *w, void *task)
{
    if ((following & 0xffffffffff) == 0xc308c48348) /* add rsp, 8; ret */
        return RSP | 2 << 9;
    fetch_bp(r, w, task);
    return r->bp - r->sp < 1 << 20 && !(r->bp % 8) ? RBP | 2 << 3 | 2 << 9 : UNKNOWN;
}

/* Moves to the caller, by a rule that is neither UNKNOWN nor OUTERMOST. */
static __always_inline void follow_rule(struct walk_registers *r, u64 rule,
                                        struct stack_window *w, void *task)
{
    u64 kind = kind_of(rule), bp_slot = rule >> 3 & 63, offset = (rule >> 9) * 8;
    if (kind == SIGNAL) {
        u64 saved = r->sp + 40; /* the registers in a ucontext_t */
        r->bp_saved_at = saved + 10 * 8;
        r->bx = lone_word(saved + 11 * 8, task);
        r->sp = lone_word(saved + 15 * 8, task);
        r->pc = lone_word(saved + 16 * 8, task);
        return;
    }
    if (kind == RBP || kind == REALIGNED)
        fetch_bp(r, w, task);

    u64 base = r->sp + offset;
    if (kind == RBP) {
        base = r->bp + offset;
    } else if (kind == RBX) {
        base = r->bx + offset;
    } else if (kind == PLT) {
        base += (r->pc & 15) >= 11 ? 8 : 0;
    } else if (kind == REALIGNED) {
        base = lone_word(r->bp - offset, task);
        r->bp_saved_at = r->bp;
    }
    if (bp_slot)
        r->bp_saved_at = base - 8 * bp_slot;
    r->sp = base;
    r->pc = stack_word(w, base - 8, task) - 1;
}
