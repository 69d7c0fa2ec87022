/* Keeps a log of what the process maps and unmaps, and of who does it. */
#include "leaks.h"

#include <linux/mman.h>

#define REGIONS_PER_CHUNK (CHUNK_SIZE / sizeof(struct region))
#define RECENT_REGIONS 16
#define KEEPS_OLD_MAPPING 4 /* MREMAP_DONTUNMAP */

static struct region *region_at(struct account *account, uint32_t index)
{
    uint32_t list = index / REGIONS_PER_CHUNK;
    struct region *chunk = list < CHUNK_LISTS ? chunk_at(&account->regions[list], CHUNK_PLAIN) : 0;
    return chunk ? chunk + index % REGIONS_PER_CHUNK : NULL;
}

static void log_region(struct account *account, struct region fields, enum region_kind kind)
{
    struct region *region = region_at(account, ADD(account->region_count, 1));
    if (!region) {
        ADD(settings()->untracked_resources, 1);
        return;
    }
    region->start = fields.start;
    region->end = fields.end;
    region->stack = fields.stack;
    region->is_in_request = fields.is_in_request;
    region->may_replace = fields.may_replace;
    PUBLISH(region->kind, kind);
}

static void drop_cancelled_regions(struct account *account)
{
    for (uint32_t count = READ(account->region_count); count; count--) {
        struct region *last = region_at(account, count - 1);
        uint16_t cancelled = REGION_CANCELLED;
        if (!last || !EXCHANGE(last->kind, cancelled, REGION_UNWRITTEN))
            return;
        if (!EXCHANGE(account->region_count, count, count - 1)) {
            PUBLISH(last->kind, REGION_CANCELLED);
            return;
        }
    }
}

/* Unmapping just what was lately mapped cancels that entry, so that the log doesn't grow. */
static void log_unmapping(struct account *account, uintptr_t start, uintptr_t end)
{
    uint32_t count = READ(account->region_count);
    for (uint32_t index = count; index && count - index < RECENT_REGIONS; index--) {
        struct region *region = region_at(account, index - 1);
        uint16_t kind = region ? READ(region->kind) : REGION_UNWRITTEN;
        if (kind < REGION_UNMAPPED || region->end <= start || end <= region->start)
            continue;
        if (kind != REGION_MAPPED || region->start != start || region->end != end ||
            region->may_replace || !EXCHANGE(region->kind, kind, REGION_CANCELLED))
            break;
        drop_cancelled_regions(account);
        return;
    }
    log_region(account, (struct region){.start = start, .end = end}, REGION_UNMAPPED);
}

static uintptr_t end_of(uintptr_t start, size_t size)
{
    return (start + size + PAGE_BYTES - 1) & -PAGE_BYTES;
}

/* `given` are the arguments of the system call `number`. For brk, they are those of sbrk. */
enum handling change_mappings(struct call *call, long number, const long *given)
{
    struct account *account = recording_account();
    const struct call *outer = account ? enclosing_call(this_lane(), call) : NULL;
    /* The scan knows glibc's heaps, and its other mappings are none of the program's business. */
    if (!account ||
        (outer ? role_of(outer).flags & ENTRY_OF_LIBC : is_in_libc(call->return_address)))
        return JUMP_ON;
    if (number == SYS_munmap) { /* It is logged first, as another thread may get the addresses. */
        if (given[0] % PAGE_BYTES == 0 && given[1] > 0)
            log_unmapping(account, given[0], end_of(given[0], given[1]));
        return JUMP_ON;
    }
    uintptr_t start = call->result =
        given == call->arguments ? call_original(call) : call_original_syscall(call);
    if (call->result == -1 || (number == SYS_brk && (!outer || given[0] <= 0)))
        return RETURN;
    if (number == SYS_mremap && given[1] && !(given[3] & KEEPS_OLD_MAPPING))
        log_unmapping(account, given[0], end_of(given[0], given[1]));
    size_t size = given[number == SYS_brk ? 0 : number == SYS_mmap ? 1 : 2];
    struct region region = {.start = start, .end = end_of(start, size), .is_in_request = !!outer,
                            .stack = number_of_stack(call),
                            .may_replace = number != SYS_mmap || given[3] & MAP_FIXED};
    log_region(account, region, REGION_MAPPED);
    return RETURN;
}

static enum handling on_mapping(struct call *call)
{
    return change_mappings(call, call->patch->detail, call->arguments);
}

void watch_mappings(struct module *libc)
{
    static const struct hook hooks[] = {
        {"mmap", on_mapping, SYS_mmap},
        {"munmap", on_mapping, SYS_munmap},
        {"mremap", on_mapping, SYS_mremap},
        {"sbrk", on_mapping, SYS_brk},
    };
    hook_functions(libc, hooks, COUNT(hooks));
}
