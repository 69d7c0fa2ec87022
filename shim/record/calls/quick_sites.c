/* The table in which stubs.S finds a site whose calls are short. One read gives all that it needs. */
#include "calls.h"

#define RETIRED 1 /* no key of a call */

struct quick_site {
    _Atomic uint64_t key;
    uintptr_t target;
    const void *return_stub;
    _Atomic uint32_t number; /* of the site; whoever sets it owns the entry */
    _Atomic uint32_t next;   /* in its bucket, as an offset in bytes */
};

_Static_assert(sizeof(struct quick_site) == 1 << QUICK_SITE_SHIFT &&
                   offsetof(struct quick_site, target) == QUICK_TARGET &&
                   offsetof(struct quick_site, return_stub) == QUICK_STUB &&
                   offsetof(struct quick_site, number) == QUICK_NUMBER &&
                   offsetof(struct quick_site, next) == QUICK_NEXT,
               "stubs.S relies on these");

/* A bucket holds its first entry itself. Each site has a place for a further one after those. */
static struct quick_site entries[QUICK_BUCKETS + MAX_SITES] PAGE_ALIGNED;
struct quick_site *const first_quick_site = entries;

/* A new child must not count in its parent's rows, even if it has run no fork handler. */
void start_quick_sites(void) { wipe_on_fork(entries, sizeof entries); }

static bool claim(struct quick_site *entry, uint32_t number)
{
    uint32_t nobody = 0;
    return EXCHANGE(entry->number, nobody, number);
}

void make_quick(const struct site *site, uintptr_t target)
{
    uint32_t number = site - sites;
    struct quick_site *first = &entries[site->returns_to % QUICK_BUCKETS], *entry = first;
    if (!claim(first, number)) {
        entry = &entries[QUICK_BUCKETS + number];
        if (PEEK(first->number) == number || !claim(entry, number))
            return;
    }
    entry->target = target;
    entry->return_stub = return_stub_of(site);
    PUBLISH(entry->key, site->returns_to | (uint64_t)site->function << FUNCTION_SHIFT);
    for (uint32_t next = PEEK(first->next); entry != first;) {
        entry->next = next;
        if (EXCHANGE(first->next, next, (entry - entries) * sizeof *entry))
            break;
    }
}

void forget_quick_site(const struct site *site)
{
    uint32_t number = site - sites;
    struct quick_site *first = &entries[site->returns_to % QUICK_BUCKETS];
    struct quick_site *entry = PEEK(first->number) == number ? first : &entries[QUICK_BUCKETS + number];
    if (PEEK(entry->key))
        PUBLISH(entry->key, RETIRED);
}
