/* Holds a thread at a hook until bpfsee has looked at its process.
 *
 * The thread waits here, inside its probe. Unlike a stop signal or ptrace, that is invisible to
 * the program, its parent and its debugger, and it ends by itself if bpfsee dies. */

#include "scope.h"
#if SCOPE != SCOPE_TREE
#include "inodes.h"
#endif

/* When each thread's hold began, until it is released. */
BPF_F_TABLE("hash", u32, u64, holds, 4096, BPF_F_NO_PREALLOC);

/* A name that dlsym was asked for, once bpfsee has its probes in. */
struct symbol {
    u32 owner; /* 0 if the process has only shared links */
    u8 name[124];
};

BPF_F_TABLE("hash", struct symbol, u8, symbols, 1 << 16, BPF_F_NO_PREALLOC);

#define RT_CONSISTENT 0
#define MOST_LOOPS (1 << 23) /* the kernel's limit, which one loop would use up in seconds */
#define LOOKS_A_ROUND (1 << 15)
#define CPU_IS_WANTED (1 << 3 | 1 << 4) /* TIF_NEED_RESCHED, in older and newer kernels */

struct wait {
    u64 deadline_ns;
    u64 stack_pointer;
    u32 tid;
};

static __always_inline bool is_cpu_wanted(void *task)
{
    return typed_field(u64, task, task_struct__thread_info + thread_info__flags) & CPU_IS_WANTED;
}

int look_for_release(void *index)
{
    u32 *tid = callback_context();
    if (!holds.lookup(tid) || is_cpu_wanted(bpf_get_current_task_btf()))
        return 1;
    return 0;
}

int wait_for_release(void *index)
{
    struct wait *w = callback_context();
    struct control *c = get_control();
    struct task_struct *task = bpf_get_current_task_btf();
    /* A killed thread can't yield, and an execve in its process may be waiting for its end. */
    if (!c || !c->armed || bpf_ktime_get_ns() > w->deadline_ns || is_being_killed(task))
        return 1;
    u32 tid = w->tid;
    bpf_loop(LOOKS_A_ROUND, CALLBACK(look_for_release), &tid, 0);
    if (!holds.lookup(&tid))
        return 1;
    /* BPF has no sleep. This helper at least gives up the CPU, on kernels that don't preempt. Only
     * on need, as it takes the lock on the process's memory, for which every new link waits. */
    char ignored;
    if (is_cpu_wanted(task))
        bpf_copy_from_user_task(&ignored, 1, (void *)w->stack_pointer, task, 0);
    return 0;
}

/* Sleepable. The cookie's low byte is the hook; the rest, for the loader's, is the distance to the
 * word that says whether its list of libraries is whole. */
int on_hook(struct pt_regs *ctx)
{
    struct control *c = get_control();
    if (!c || !c->armed)
        return 0;
    s64 cookie = bpf_get_attach_cookie(ctx);
    u32 hook = cookie & 0xff;
    u32 pid = current_pid(c);
    struct process *p = processes.lookup(&pid);
    if (!p)
        return 0;
    u32 image = p->image;
    struct image *known = images.lookup(&image);
    if (hook == HOOK_FORK && !(known && known->linked_thread))
        return 0;
    if (hook == HOOK_CATCH_UP) {
        s32 result = result_in(ctx, cookie >> 9);
        if (cookie >> 8 & 1 ? result <= 0 : result != 0)
            return 0;
    }
    if (hook == HOOK_LOADER && cookie >> 8) {
        u32 state = RT_CONSISTENT;
        bpf_copy_from_user(&state, sizeof state, (void *)(ctx->ip + (cookie >> 8)));
        if (state != RT_CONSISTENT)
            return 0;
    }
    u64 space[(SHORT_EVENT + sizeof(struct symbol)) / sizeof(u64)] = {};
    struct event *e = (struct event *)space;
    e->detail = hook;
    if (hook == HOOK_SYMBOL) {
        struct symbol *symbol = (struct symbol *)e->path;
        symbol->owner = known && known->linked_thread ? p->owner : 0;
        bpf_copy_from_user(symbol->name, 1, (void *)ctx->si); /* faults its page in */
        bpf_probe_read_user_str(symbol->name, sizeof symbol->name, (void *)ctx->si);
        if (symbols.lookup(symbol))
            return 0;
    }

    u64 began_ns = e->at_ns = bpf_ktime_get_ns();
    struct wait w = {
        .deadline_ns = began_ns + (hook == HOOK_EXIT ? c->exit_hold_limit_ns : c->hold_limit_ns),
        .stack_pointer = ctx->sp,
        .tid = number_of((void *)bpf_get_current_task_btf(), c),
    };
    u32 tid = e->tid = w.tid;
#ifdef ON_EXIT_HOOK
    if (hook == HOOK_EXIT)
        ON_EXIT_HOOK(image, tid, ctx);
#endif
    if (holds.update(&tid, &began_ns)) {
        lose(LOSS_HOLD);
        return 0;
    }
    /* If bpfsee is busy or stopped, only the first to find that out pays for it. */
    if (announce(e, sizeof space, EVENT_HOLD, pid, p) && !c->is_away)
        bpf_loop(MOST_LOOPS, CALLBACK(wait_for_release), &w, 0);
    if (!holds.delete(&tid) && c->armed && !is_being_killed(bpf_get_current_task_btf())) {
        c->is_away = true;
        announce(e, SHORT_EVENT, EVENT_HOLD_EXPIRED, pid, p);
    }
    u64 held_ns = bpf_ktime_get_ns() - began_ns;
    add(c->held_ns, held_ns);
#ifdef ON_RELEASE
    struct thread *t = known_thread();
    if (t)
        ON_RELEASE(t, held_ns);
#endif
    return 0;
}
