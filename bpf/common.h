/* What every program needs: the control block, loss counters and small tools.
 * Upper-case names that no header defines come from bpfsee/engines/probes/kernel/. */

#include "arch.h"

struct control {
    u64 losses[LOSS_KINDS];
    u64 last_image;
    u64 pid_namespace; /* bpfsee's, in which processes are named; 0 for the initial one */
    u64 cgroup_id;
    u64 stacks_recorded;
    u32 follower;   /* its PID, if threads are to stop for it */
    u32 changes;    /* counts changes to `processes` and `waits`, so that threads reread them */
    u32 has_multi_links;
    u32 pid_level;  /* how deep bpfsee's PID namespace is nested */
    u32 tracer;     /* bpfsee's PID */
    u32 armed;      /* cleared when the trace ends, or bpfsee dies */
    u32 generation; /* of the links whose hits count, which lets them be swapped at a stroke */
};

BPF_F_TABLE("array", int, struct control, control, 1, BPF_F_MMAPABLE);

/* Adds atomically, since probes can be preempted, and share counters between CPUs. */
#define add(counter, amount) ((void)__sync_fetch_and_add(&(counter), (amount)))

/* Adds atomically, and returns the new total. With LLVM 20, BCC can't emit an atomic fetch-and-add,
 * and older assemblers have no name for it. So it is spelled in bytes, of which the second holds
 * the two registers. */
static __always_inline u64 add_and_get(u64 *counter, u64 amount)
{
    u64 before = amount;
    asm volatile(".irp source, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9\n"
                 ".irp place, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9\n"
                 ".ifc %0%1, r\\source\\()r\\place\n"
                 ".byte 0xdb, \\source * 16 + \\place, 0, 0, 1, 0, 0, 0\n"
                 ".endif\n .endr\n .endr"
                 : "+r"(before)
                 : "r"(counter)
                 : "memory");
    return before + amount;
}

/* Hides a value's origin from the compiler, so that the verifier sees the code as written. */
#define opaque(value) asm volatile("" : "+r"(value))

#define kernel_field(type, base, offset)                                      \
    ({                                                                        \
        type field_ = 0;                                                      \
        bpf_probe_read_kernel(&field_, sizeof field_, (char *)(base) + (offset)); \
        field_;                                                               \
    })

/* Reads a field without a helper call, from a pointer whose type the verifier knows. */
#define typed_field(type, base, offset) (*(type volatile *)((char *)(base) + (offset)))

/* BCC can't compile a bpf_loop callback as one, so it is compiled as a program, and joined to its
 * caller on loading. Its second argument is then still in r2. */
#define CALLBACK(name) ((void *)bpf_pseudo_fd(BPF_PSEUDO_FUNC, CALLBACK_##name))
#define callback_context()                           \
    ({                                               \
        void *context_;                              \
        asm volatile("%0 = r2" : "=r"(context_));    \
        context_;                                    \
    })

static __always_inline struct control *get_control(void)
{
    int first = 0;
    return control.lookup(&first);
}

static __always_inline void lose(u32 kind)
{
    struct control *c = get_control();
    if (c)
        add(c->losses[kind], 1);
}

static __always_inline u64 user_word(u64 address)
{
    u64 word = 0;
    bpf_probe_read_user(&word, sizeof word, (void *)address);
    return word;
}

#define SIGKILL 9

static __always_inline bool is_being_killed(void *task)
{
    return typed_field(u64, task, task_struct__pending + sigpending__signal) >> (SIGKILL - 1) & 1;
}

/* In place of a register, at an exit that comes before the result is known. */
#define NO_RESULT (GENERAL_REGISTERS + 1)

/* `reg` counts words into `struct pt_regs`. Past the general registers, the result is 0. */
static __always_inline u64 result_in(struct pt_regs *ctx, u32 reg)
{
    if (reg == __builtin_offsetof(struct pt_regs, REG_RESULT) / 8)
        return ctx->REG_RESULT;
    if (reg >= GENERAL_REGISTERS)
        return 0;
    return kernel_field(u64, bpf_task_pt_regs(bpf_get_current_task_btf()), 8 * reg);
}

/* Returns a time's bar in a histogram that has four bars to each power of two. */
static __always_inline u32 bar_of(u64 ns)
{
    u64 shift = 0;
#pragma unroll
    for (u64 step = 32; step; step /= 2) {
        /* No branches: each would double the verifier's work. */
        s64 is_small = (ns >> 2 >> shift >> step) - 1;
        opaque(is_small);
        shift += step & ~(is_small >> 63);
    }
    return 4 * shift + (ns >> shift);
}
