/* The part of syscalls.c that bpfsee runs on each living thread, to see its uncounted calls. */

/* What `report_thread` writes. */
struct record {
    struct row_key key;
    struct total total;
    u64 descriptors[2];
    u32 pid;
    u32 tid; /* This is set only for a call that hasn't returned. */
};

BPF_ARRAY(record_layout, struct record, 1); /* only tells Python the layout */

#if WALKS
BPF_ARRAY(other_walk, struct walk, 1);

struct other_thread {
    struct walk *walk;
    void *task;
};

int walk_other_frame(void *index)
{
    struct other_thread *other = callback_context();
    if (walk_one_frame(other->walk, other->task))
        return 1;
    return 0;
}

/* Walks the stack of a blocked thread, if that wasn't done when its call began. */
static __always_inline u64 stack_of_other(void *task, u32 image)
{
    int first = 0;
    struct other_thread other = {other_walk.lookup(&first), task};
    struct image *known = images.lookup(&image);
    if (!other.walk || !known)
        return 0;
    take_user_registers(other.walk, task);
    begin_walk(other.walk, known->layout);
    bpf_loop(MAX_FRAMES, CALLBACK(walk_other_frame), &other, 0);
    return end_walk(other.walk);
}
#endif

/* Writes a thread's pending rows, and the call that it is in. It may be running meanwhile. */
int report_thread(struct task_visit *visit)
{
    void *task = *(void *volatile *)&visit->task;
    struct control *c = get_control();
    struct settings *set = get_settings();
    if (!task || !c || !set)
        return 0;
    u32 pid = pid_of(task, c);
    struct process *p = processes.lookup(&pid);
    struct thread *t = threads.task_storage_get(task, 0, 0);
    if (t)
        p = &t->process;
    if (!p || p->waiting)
        return 0;

    struct record r = {.pid = pid};
    r.key.image = BY_IMAGE ? p->image : 0;
    r.key.tid = BY_THREAD ? number_of(task, c) : 0;
    struct call call = {};
    u32 phase = UNSEEN;
    if (t) {
        struct thread_state *s = &t->state;
        u64 claim = set->stopped_ns ? BY_REPORT : UNCLAIMED;
        if (__sync_val_compare_and_swap(&s->claim, UNCLAIMED, claim) == BY_EXIT)
            return 0;
#pragma nounroll
        for (int at = 0; at < PENDING_ROWS; at++) {
            struct pending *row = &s->pending[at];
            r.key.what = row->what;
            r.key.stack = row->stack;
            in_order();
            r.total = row->total;
            in_order();
            if (r.total.calls && r.key.what == row->what && r.key.stack == row->stack)
                bpf_seq_write(*visit->meta, &r, sizeof r);
        }
        phase = s->phase;
        in_order();
        call = s->call;
    }
    if (ONLY_FAILED)
        return 0;

    bool was_entered = true;
    u64 ended_ns = set->stopped_ns ?: bpf_ktime_get_ns();
    if (phase == UNSEEN || (!SEES_ENTRIES && phase == OUTSIDE)) {
        struct pt_regs *regs = registers_of(task);
        if (!is_in_call(regs) || is_exiting(task))
            return 0;
        call.what = identify(task, number_in(regs));
        if (FILTER && !is_chosen(call.what))
            return 0;
        call.began_ns = first_seen_ns(p->image, set) ?: ended_ns;
        was_entered = false;
    } else if (phase < INSIDE) {
        return 0;
    }
    u64 ns = TIMING && ended_ns > call.began_ns ? ended_ns - call.began_ns : 0;
    if (!BY_FD || !was_entered)
        name_arguments_late(&call, task, PROGRAM_REPORT);
#if WALKS
    if (!STACKS || !was_entered)
        call.stack = stack_of_other(task, p->image);
#endif
    r.tid = number_of(task, c);
    r.key.what = outcome(call.what, BLOCKED, ns, set);
    r.key.stack = call.stack;
    r.total = (struct total){1, ns, ns};
    r.descriptors[0] = call.descriptors[0];
    r.descriptors[1] = call.descriptors[1];
    bpf_seq_write(*visit->meta, &r, sizeof r);
    return 0;
}
