/* Tells calls apart by their stacks, in a way that holds under ASLR and in other processes. */
#include "sites.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unwind.h>

#define SHOWN_DEPTH 48

extern const char __ehdr_start[], __etext[];

struct memo *memos;

struct walk {
    uintptr_t caller;
    bool for_site; /* stop at recursion, so that its depth makes no new sites */
    unsigned depth;
    uintptr_t addresses[SHOWN_DEPTH], *slots[SITE_DEPTH];
};

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *argument)
{
    struct walk *walk = argument;
    uintptr_t address = _Unwind_GetIP(context);
    bool ours = address >= (uintptr_t)__ehdr_start && address < (uintptr_t)__etext;
    if (!address || (walk->depth ? ours : address != walk->caller))
        return _URC_NO_REASON;
    if (walk->for_site)
        walk->slots[walk->depth] = (uintptr_t *)_Unwind_GetCFA(context) - 1;
    walk->addresses[walk->depth++] = address;
    for (unsigned index = 0; walk->for_site && index + 1 < walk->depth; index++)
        if (walk->addresses[index] == address)
            return _URC_END_OF_STACK;
    bool full = walk->depth == (walk->for_site ? SITE_DEPTH : SHOWN_DEPTH);
    return full ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static void unwind(struct walk *walk, void *caller, bool for_site)
{
    walk->caller = (uintptr_t)caller;
    walk->for_site = for_site;
    walk->depth = 0;
    _Unwind_Backtrace(visit, walk);
}

/* Turns an address into an offset, and returns its module. */
static const char *place(uintptr_t *address)
{
#if __GLIBC_PREREQ(2, 35)
    struct dl_find_object found;
    bool is_mapped = _dl_find_object((void *)*address, &found) == 0;
    struct link_map *module = is_mapped ? found.dlfo_link_map : NULL;
#else
    Dl_info found;
    struct link_map *module = NULL;
    dladdr1((void *)*address, &found, (void **)&module, RTLD_DL_LINKMAP);
#endif
    *address = module ? *address - module->l_addr : 0;
    return !module ? "" : *module->l_name ? module->l_name : process.exe;
}

static uint64_t hash_name(const char *path)
{
    uint64_t hash = 0;
    for (const char *name = base_name(path); *name; name++)
        hash = hash * 131 + *name;
    return hash;
}

/* A sum over the distinct frames: their order only varies with the path through a recursion. */
static uint64_t hash_walk(const struct walk *walk)
{
    uint64_t hash = hash_name(process.exe);
    for (unsigned index = 0; index < walk->depth; index++) {
        uintptr_t offset = walk->addresses[index];
        bool repeated = false;
        for (unsigned earlier = 0; earlier < index; earlier++)
            repeated |= walk->addresses[earlier] == offset;
        const char *module = place(&offset);
        hash += repeated ? 0 : mix(hash_name(module), offset);
    }
    return hash;
}

/* 48 bits, of which the lowest 12 are the caller's: may_be() rules most calls out by those. */
static uint64_t name_site(const struct walk *walk, unsigned kind)
{
    return (mix(hash_walk(walk), kind) >> 28 | 1ull << 35) << 12 | (walk->caller & 0xfff);
}

static void memorise(struct memo *memo, uint64_t key, const struct walk *walk, uint64_t site)
{
    for (unsigned index = 0; index < walk->depth; index++)
        if (*walk->slots[index] != walk->addresses[index])
            return; /* a signal's frame */
    uint32_t version = memo->version;
    if (version & 1 || !SWAP(memo->version, version, version + 1))
        return;
    memo->depth = walk->depth;
    memo->key = key;
    memo->site = site;
    for (unsigned index = 0; index < walk->depth; index++) {
        memo->frames[index].slot = walk->slots[index];
        memo->frames[index].address = walk->addresses[index];
    }
    __atomic_store_n(&memo->version, version + 2, __ATOMIC_RELEASE);
}

uint64_t learn_site(void *caller, unsigned kind, uint64_t key)
{
    static unsigned evictions;
    struct walk walk;
    thread.busy = true;
    unwind(&walk, caller, true);
    uint64_t site = name_site(&walk, kind);
    thread.busy = false;
    if (!memos) {
        long address = KERNEL(mmap, 0, sizeof *memos * ((1 << MEMO_BITS) + WAYS),
                              PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
        SWAP(memos, NULL, address < 0 ? NULL : (void *)address);
    }
    if (memos && walk.depth) {
        struct memo *ways = ways_for(key);
        unsigned way = 0;
        while (way < WAYS && ways[way].version)
            way++;
        memorise(&ways[way < WAYS ? way : mix(evictions++, 0) % WAYS], key, &walk, site);
    }
    return site;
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
            state->sites[added - 1] = (struct site){id, 0, 0, call->function, call->traits};
        }
        if (!*entry)
            SWAP(*entry, 0, added); /* the loser of a race leaves a record with no hits */
        if (state->sites[*entry - 1].id == id)
            return &state->sites[*entry - 1];
    }
}

void record_site(uint64_t id, const struct call *call)
{
    struct site *site = record_of(id, call);
    if (!site) {
        ADD(state->totals.sites_dropped, 1);
        return;
    }
    ADD(site->hits, 1);
    if (call->size > site->largest)
        site->largest = call->size;
}

void record_stack(const struct call *call, int error)
{
    uint32_t index = ADD(state->totals.stacks, 1);
    if (index >= MAX_STACKS)
        return;
    struct stack *stack = &state->stacks[index];
    stack->fd = call->path ? -1 : call->fd;
    stack->function = call->function;
    stack->error = error;
    if (call->path || call->fd >= 0)
        locate(call->fd, call->path, stack->subject, sizeof stack->subject);

    struct walk walk;
    thread.busy = true;
    unwind(&walk, call->caller, false);
    char *at = stack->text, *end = at + sizeof stack->text;
    for (unsigned depth = 0; depth < walk.depth && end - at > 1024; depth++) {
        const char *module = place(&walk.addresses[depth]);
        at = append(append_number(at, end, walk.addresses[depth], 16), end, " ");
        if (base_name(module) != module && *module != '/')
            locate(AT_FDCWD, module, at, end - at - 1);
        else
            append(at, end - 1, module);
        at += length(at) + 1;
    }
    thread.busy = false;
}

/* Records where the program first writes to a full stdout. printf's own write can't be seen, but
 * the first output orients the stream and then allocates its buffer. */
__attribute__((noinline)) void look_for_output(const struct call *call)
{
    bool buffers = call->function == F_MALLOC && stdout->_mode && !stdout->_IO_buf_base;
    if (!buffers && call->fd != 1)
        return;
    char path[16];
    locate(1, NULL, path, sizeof path);
    if (same(path, "/dev/full") && SWAP(state->totals.output_found, 0, 1))
        record_stack(call, ENOSPC);
}
