/* What the leak scan must know, and can't find out afterwards: threads' last registers, and the
 * memory that belongs to an allocator other than glibc's. */

#include "scope.h"
#include "stacks.h"

#define SIGNAL_GROUP_EXIT 4

struct thread_key {
    u32 image;
    u32 tid;
};

struct last_registers {
    u64 sp;
    u64 thread_pointer;
    u32 was_killed;
    u32 is_oom_victim; /* only from peek_at_thread */
    u64 values[SAVED_WORDS]; /* a `struct pt_regs` if it was killed, else what calls preserve */
};

struct region_key {
    u64 image;
    u64 start; /* 0 for the brk heap */
};

struct region {
    u64 end;
    u64 at_ns;
    u64 is_in_request;
    u64 stack; /* only outside a request */
};

BPF_F_TABLE("hash", struct thread_key, struct last_registers, last_registers, 1 << 14,
            BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", struct region_key, struct region, regions, (MAX_ROWS + 3) / 4,
            BPF_F_NO_PREALLOC);

static __always_inline void keep_registers(u32 image, u32 tid, struct last_registers *last,
                                           bool replaces)
{
    struct thread_key key = {image, tid};
    void *task = (void *)bpf_get_current_task_btf();
    last->thread_pointer = kernel_field(u64, task, THREAD_POINTER_OFFSET);
    if (replaces)
        last_registers.delete(&key);
    if (last_registers.insert(&key, last) && !last_registers.lookup(&key))
        lose(LOSS_THREAD);
}

/* In a call, only the registers that it must preserve can hold anything. */
static __always_inline void note_exiting_thread(u32 image, u32 tid, struct pt_regs *regs)
{
    struct last_registers last = {
        .sp = regs->REG_SP,
        .values = {PRESERVED_REGISTERS(regs)},
    };
    /* The first are best: exit() runs over main's old frame, and uncovers stale pointers. */
    keep_registers(image, tid, &last, false);
}

static __always_inline void note_killed_thread(struct thread *t)
{
    struct task_struct *task = bpf_get_current_task_btf();
    void *signal = kernel_field(void *, task, task_struct__signal);
    bool is_killed = kernel_field(u32, signal, signal_struct__flags) & SIGNAL_GROUP_EXIT;
    if (!is_killed && t->tid != t->pid) /* only the main thread's stack can't be told as dead */
        return;
    void *regs = (void *)bpf_task_pt_regs(task);
    bool is_by_signal = kernel_field(u32, task, task_struct__exit_code) & 0x7f;
    if (is_killed && !is_by_signal && ((struct pt_regs *)regs)->REG_SYSCALL == SYS_EXIT_GROUP)
        return note_exiting_thread(t->process.image, t->tid, regs);
    struct last_registers last = {
        .sp = kernel_field(u64, regs, __builtin_offsetof(struct pt_regs, REG_SP)),
        .was_killed = is_killed,
    };
    if (is_killed)
        bpf_probe_read_kernel(last.values, sizeof last.values, regs);
    /* A signal can come while exit() runs its handlers, whose frames are then alive. */
    keep_registers(t->process.image, t->tid, &last, is_by_signal);
}

struct peeked {
    u32 pid, tid;
    struct last_registers last;
};

BPF_ARRAY(peeked_layout, struct peeked, 1); /* only tells Python the layout */

/* Writes a thread's registers as they were when it entered the kernel, so it needs no stop. */
int peek_at_thread(struct task_visit *visit)
{
    void *task = *(void *volatile *)&visit->task;
    struct control *c = get_control();
    if (!task || !c)
        return 0;
    struct peeked peeked = {pid_of(task, c), number_of(task, c), {.was_killed = true}};
    if (!processes.lookup(&peeked.pid))
        return 0;
    void *regs = (void *)bpf_task_pt_regs(task);
    peeked.last.sp = kernel_field(u64, regs, __builtin_offsetof(struct pt_regs, REG_SP));
    peeked.last.thread_pointer = kernel_field(u64, task, THREAD_POINTER_OFFSET);
    void *signal = kernel_field(void *, task, task_struct__signal);
    peeked.last.is_oom_victim = kernel_field(u64, signal, signal_struct__oom_mm) != 0;
    bpf_probe_read_kernel(peeked.last.values, sizeof peeked.last.values, regs);
    bpf_seq_write(*visit->meta, &peeked, sizeof peeked);
    return 0;
}

/* On sys_exit, and only once such an allocator has been seen. */
int on_mapped(struct bpf_raw_tracepoint_args *ctx)
{
    struct pt_regs *regs = (struct pt_regs *)bpf_task_pt_regs(bpf_get_current_task_btf());
    u64 number = regs->REG_SYSCALL, result = ctx->args[1];
    if ((number != SYS_MMAP && number != SYS_BRK && number != SYS_MREMAP) || (s64)result <= 0)
        return 0;
    struct thread *t = current_thread(get_control());
    struct image *image = t ? image_of(t) : NULL;
    if (!image)
        return 0;
    struct region_key key = {t->process.image, number == SYS_BRK ? 0 : result};
    u64 length = regs->REG_ARG2, new_length = regs->REG_ARG3;
    opaque(length);
    opaque(new_length);
    struct region region = {
        .end = result + (number == SYS_BRK ? 0 : number == SYS_MMAP ? length : new_length),
        .at_ns = bpf_ktime_get_ns(),
        .is_in_request = t->state.request.return_slot != 0,
    };
    if (!region.is_in_request && number != SYS_BRK)
        region.stack = record_interrupted_stack(&t->state.walk, image->layout);
    if ((region.is_in_request || number != SYS_BRK) && regions.update(&key, &region))
        lose(LOSS_ROW);
    return 0;
}
