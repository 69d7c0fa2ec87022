/* The recorder of `bpfsee leaks`. */
#include "leaks.h"

static enum handling on_syscall(struct call *call)
{
    long number = call->arguments[0];
    if (number == SYS_mmap || number == SYS_munmap || number == SYS_mremap)
        return change_mappings(call, number, call->arguments + 1);
    return on_descriptor_syscall(call);
}

static void start(void)
{
    wipe_on_fork(&tables, sizeof tables);
    on_other_syscall = on_syscall;
    open_account();
}

static void module_added(struct module *module)
{
    patch_allocator(module);
    if (module->is_loader)
        watch_thread_storage(module);
    if (module->is_libc) {
        watch_mappings(module);
        watch_descriptors(module);
        watch_threads(module);
    }
}

/* An exception is leaving an allocator function. */
static void unwound(void)
{
    struct lane *lane = this_lane();
    if (lane)
        lane->open_call = lane->is_reallocating = 0;
}

static bool needs_last_look(void)
{
    struct account *account = READ(tables.account);
    uint32_t open = GATE_OPEN;
    if (!account || !EXCHANGE(account->gate, open, GATE_FROZEN))
        return false;
    int64_t live_blocks = 0;
    for (uint32_t next = READ(account->last_lane); next;) {
        const struct lane *lane = referent(next);
        live_blocks += lane->allocations - lane->frees;
        next = lane->previous;
    }
    bool has_threads = READ(account->lane_count) > 1 || READ(account->threads);
    return (settings()->scans && live_blocks) || has_threads || READ(account->open_descriptors);
}

const struct recorder recorder = {
    .start = start,
    .may_start_unrelocated = true,
    .forked = open_account,
    .module_added = module_added,
    .unwound = unwound,
    .needs_last_look = needs_last_look,
};
