/* Tells bpfsee that a thread has reached a hook. If the thread is followed, it stops there too. */

#include "scope.h"
#if SCOPE != SCOPE_TREE
#include "inodes.h"
#endif

/* A name that a process has asked dlsym for, once bpfsee has put its probes in. */
struct symbol {
    u32 owner;
    u8 name[124];
};

BPF_F_TABLE("hash", struct symbol, u8, symbols, 1 << 16, BPF_F_NO_PREALLOC);

#define RT_CONSISTENT 0
#define RT_DELETE 2
#define PTRACE_TRACEME 0
#define PTRACE_ATTACH 16
#define PTRACE_SEIZE 0x4206

/* The program is sleepable. The cookie's low byte is the hook. For the loader's hook, the rest is
 * the distance to the word that says whether its list of libraries is whole. */
int on_hook(struct pt_regs *ctx)
{
    struct control *c = get_control();
    if (!c || !c->armed)
        return 0;
    s64 cookie = bpf_get_attach_cookie(ctx);
    void *task = (void *)bpf_get_current_task_btf();
    u32 pid = current_pid(c);
    struct process *p = processes.lookup(&pid);
    if (!p)
        return 0;
    if (!known_thread()) /* If this fails, nothing is lost: the first probe tries again. */
        enrol_thread(pid, p, c);
    u64 space[(SHORT_EVENT + sizeof(struct symbol)) / sizeof(u64)] = {};
    struct event *e = (struct event *)space;
    u32 hook = e->detail = cookie & 0xff;

    if (hook == HOOK_LOADER && cookie >> 8) {
        u32 state = RT_CONSISTENT, image = p->image;
        bpf_copy_from_user(&state, sizeof state, (void *)(ctx->REG_PC + (cookie >> 8)));
        struct image *known = images.lookup(&image);
        /* Another library can take the freed addresses before bpfsee has looked again. */
        if (state == RT_DELETE && known && !is_followed(task, c))
            known->layout = 0;
        if (state != RT_CONSISTENT)
            return 0;
    } else if (hook == HOOK_SYMBOL) {
        struct symbol *symbol = (struct symbol *)e->path;
        symbol->owner = p->owner;
        bpf_copy_from_user(symbol->name, 1, (void *)ctx->REG_ARG2); /* This faults its page in. */
        bpf_probe_read_user_str(symbol->name, sizeof symbol->name, (void *)ctx->REG_ARG2);
        if (symbols.lookup(symbol))
            return 0;
    } else if (hook == HOOK_DEBUGGER) {
        u32 request = ctx->REG_ARG1, wanted = ctx->REG_ARG2;
        if (request != PTRACE_TRACEME && request != PTRACE_ATTACH && request != PTRACE_SEIZE)
            return 0;
        e->amount = request == PTRACE_TRACEME ? 0 : wanted;
    }
    e->tid = number_of(task, c);
    e->flags = stop_for_follower(c) ? FLAG_FOLLOWED : 0;
    send_long_event(e, sizeof space, EVENT_HOOK, pid, p);
    return 0;
}
