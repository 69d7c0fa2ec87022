/* Records sites and stacks, in a way that holds under ASLR and in other processes. */
#include "rules.h"

#include <fcntl.h>

bool add_frame(struct walk *walk, uintptr_t address)
{
    walk->addresses[walk->depth++] = address;
    for (unsigned index = 0; walk->for_site && index + 1 < walk->depth; index++)
        if (walk->addresses[index] == address)
            return false;
    return walk->depth < (walk->for_site ? SITE_DEPTH : SHOWN_DEPTH);
}

uint64_t hash_name(const char *path)
{
    uint64_t hash = 0;
    for (const char *name = base_name(path); *name; name++)
        hash = hash * 131 + *name;
    return hash;
}

/* A sum over the distinct frames: their order only varies with the path through a recursion. */
static uint64_t hash_walk(const struct walk *walk)
{
    uint64_t hash = hash_name(this_process.exe);
    for (unsigned index = 0; index < walk->depth; index++) {
        uintptr_t offset = walk->addresses[index];
        bool repeated = false;
        for (unsigned earlier = 0; earlier < index; earlier++)
            repeated |= walk->addresses[earlier] == offset;
        const char *module = to_offset(&offset);
        hash += repeated ? 0 : mix(hash_name(module), offset);
    }
    return hash;
}

/* An ID has 48 bits. The lowest 12 are the caller's, by which may_be() rules most calls out. */
uint64_t name_site(const struct walk *walk, unsigned kind)
{
    return (mix(hash_walk(walk), kind) >> 28 | 1ull << 35) << 12 | (walk->caller & 0xfff);
}

static struct site *record_of(uint64_t id, const struct call *call)
{
    uint32_t added = 0;
    for (uint64_t probe = id >> 12;; probe++) {
        uint32_t *entry = &state->site_index[probe % COUNT(state->site_index)];
        if (!*entry && !added) {
            if (state->totals.sites >= MAX_SITES ||
                (added = ADD(state->totals.sites, 1) + 1) > MAX_SITES)
                return NULL;
            state->sites[added - 1] =
                (struct site){id, .function = call->function, .traits = call->traits};
        }
        if (!*entry)
            SWAP(*entry, 0, added); /* The loser of a race leaves a record with no hits. */
        struct site *site = &state->sites[(*entry - 1) % MAX_SITES];
        if (site->id == id)
            return site;
    }
}

static bool can_be_interrupted(const struct call *call)
{
    /* A transfer that must stay whole is often one that never blocks, such as a wake-up. */
    bool is_stream = call->traits & (ON_PIPE | ON_SOCKET) && call->traits & CAN_SHORTEN;
    if (call->interruption == NEVER ||
        (is_transfer(call->function) && !(is_stream && may_block(call->fd))))
        return false;
    return has_interrupting_handler(call->interruption);
}

void record_site(uint64_t id, const struct call *call)
{
    struct site *site = record_of(id, call);
    if (!site) {
        ADD(state->totals.sites_dropped, 1);
        return;
    }
    uint64_t hits = ADD(site->hits, 1) + 1;
    if (call->size > site->largest)
        site->largest = call->size;
    /* Looking for a handler is slow, so it is done at calls 1, 2, 4, 8 and so on. */
    if (!site->interruptible && !(hits & (hits - 1)) && can_be_interrupted(call))
        site->interruptible = hits;
}

static void write_frames(struct recorded_stack *stack, void *caller, bool starts_at_pc)
{
    struct walk walk;
    this_thread.busy = true;
    walk_program(&walk, caller, false);
    walk.addresses[0] += starts_at_pc; /* Readers take every address for a return address. */
    char *at = stack->text, *end = at + sizeof stack->text;
    for (unsigned depth = 0; depth < walk.depth && end - at > 1024; depth++) {
        const char *module = to_offset(&walk.addresses[depth]);
        at = append(append_number(at, end, walk.addresses[depth], 16), end, " ");
        if (base_name(module) != module && *module != '/')
            locate(AT_FDCWD, module, at, end - at - 1);
        else
            append(at, end - 1, module);
        at += length(at) + 1;
    }
    this_thread.busy = false;
    stack->pid = this_process.pid;
    __atomic_store_n(&stack->tid, thread_id(), __ATOMIC_RELEASE); /* This marks it complete. */
}

/* Returns whether it is the run's first. */
bool record_stack(const struct call *call, int error)
{
    uint32_t index = ADD(state->totals.stacks, 1);
    if (index >= MAX_STACKS)
        return false;
    struct recorded_stack *stack = &state->stacks[index];
    stack->fd = call->path ? -1 : call->fd;
    stack->function = call->function;
    stack->error = error;
    if (call->path || call->fd >= 0)
        locate(call->fd, call->path, stack->subject, sizeof stack->subject);
    write_frames(stack, call->caller, false);
    return index == 0;
}

void record_death(void *pc, int signal)
{
    uint32_t index = ADD(state->totals.deaths, 1);
    if (index < MAX_STACKS) {
        state->deaths[index].signal = signal;
        write_frames(&state->deaths[index], pc, true);
    }
}

/* A hunt folds findings that leave by the same call of exit, if no clean run does. The place of
 * that call is known by the innermost `depth` frames. */
void record_exit(void *caller, unsigned depth)
{
    if (!(state->plan.options & SURVEY) && !state->totals.any_fired)
        return;
    struct walk walk = {.depth = 1, .addresses = {(uintptr_t)caller}};
    if (depth > 1)
        walk_program(&walk, caller, true);
    walk.depth = walk.depth < depth ? walk.depth : depth;
    uint64_t place = hash_walk(&walk) ?: 1, *exits = state->totals.exits;
    for (unsigned index = 0; index < MAX_EXITS; index++)
        if (SWAP(exits[index], 0, place) || exits[index] == place)
            return;
}

/* Records the call as the program's first output, if stdout is the full disk. */
void record_full_stdout(const struct call *call)
{
    char path[16];
    locate(1, NULL, path, sizeof path);
    if (same(path, "/dev/full") && SWAP(state->totals.output_found, 0, 1)) {
        state->totals.any_fired = true;
        on_rule_fired(record_stack(call, ENOSPC));
    }
}
