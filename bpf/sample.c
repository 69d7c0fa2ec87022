/* Samples the stacks of traced threads on the CPU clock. No uprobe is involved. */

#include "stacks.h"

struct thread_state {
    u64 next_look_ns;
    u64 patience_ns;
    struct walk walk;
};

struct thread;
static __always_inline void look_at_once(struct thread *t);
#define ON_EXEC look_at_once

#include "scope.h"

#define SHORTEST_PATIENCE_NS 500000
#define LONGEST_PATIENCE_NS 1000000000

struct sample_key {
    u64 image;
    u64 stack;
};

BPF_F_TABLE("hash", struct sample_key, u64, samples, MAX_ROWS, BPF_F_NO_PREALLOC);

static __always_inline void look_at_once(struct thread *t)
{
    t->state.next_look_ns = t->state.patience_ns = 0;
}

/* Nothing announces a new library. So bpfsee is asked to look when a walk fails, ever more rarely
 * if that doesn't help, as with a JIT's code; and now and then besides, as dlclose frees addresses. */
static __always_inline void ask_for_look(struct thread *t, bool is_whole)
{
    struct thread_state *s = &t->state;
    u64 now_ns = bpf_ktime_get_ns();
    if (now_ns < s->next_look_ns + (is_whole ? LONGEST_PATIENCE_NS : 0))
        return;
    if (is_whole || s->patience_ns < SHORTEST_PATIENCE_NS)
        s->patience_ns = SHORTEST_PATIENCE_NS;
    else if (s->patience_ns < LONGEST_PATIENCE_NS)
        s->patience_ns *= 2;
    s->next_look_ns = now_ns + s->patience_ns;
    send_event(EVENT_UNKNOWN_CODE, t->pid, t->tid, &t->process, 0, 0, 0);
}

int on_sample(void *ctx)
{
    struct thread *t = current_thread(get_control());
    if (!t || t->process.waiting || !kernel_field(u64, bpf_get_current_task_btf(), task_struct__mm))
        return 0;
    struct image *image = image_of(t);
    struct walk *walk = &t->state.walk;
    struct sample_key key = {t->process.image};
    key.stack = record_interrupted_stack(walk, image ? image->layout : 0);
    ask_for_look(t, walk->stack.whole && !walk->stack.layout);
    u64 zero = 0;
    u64 *count = samples.lookup_or_try_init(&key, &zero);
    if (count)
        add(*count, 1);
    else
        lose(LOSS_ROW);
    return 0;
}
