/* Keeps the places that call traced functions, and tells a library's own calls from the others. */
#include "calls.h"

#define NO_FUNCTION UINT16_MAX
#define SITE_BUCKETS 4096

/* Site 0 is unused. A forked child keeps its parent's sites, since it may return through them. */
struct site sites[MAX_SITES];
static _Atomic uint16_t site_buckets[SITE_BUCKETS];
static _Atomic uint32_t site_count;

const struct site *site_behind(uintptr_t address)
{
    uintptr_t offset = address - (uintptr_t)return_stubs;
    return offset < MAX_SITES * STUB_BYTES ? &sites[offset / STUB_BYTES] : NULL;
}

/* A fault's wrapper counts as the function that it stands for. Returns false if there is none. */
static bool find_home(struct function *wrapper)
{
    for (const struct library *each = libraries; each < libraries + library_count; each++)
        for (unsigned index = 0; each->module && each->is_system && index < each->function_count; index++)
            if (same(name_of(&functions[each->first_function + index]), name_of(wrapper))) {
                wrapper->home = each - libraries;
                return true;
            }
    return false;
}

/* Learns what the function's name says, when it is first called. */
static void describe(struct function *function)
{
    const struct library *library = &libraries[function->library];
    bool is_known = !library->is_fault_library || find_home(function);
    function->volume = libraries[function->home].is_system ? volume_of(name_of(function)) : 0;
    atomic_thread_fence(memory_order_release);
    function->kind = !is_known ? INNER : can_be_wrapped(name_of(function)) ? COUNTED : UNWRAPPED;
}

/* A return address inside the library means its own call, unless a callback made a tail call. */
enum site_kind kind_of_site(uintptr_t returns_to, struct function *function)
{
    if (function->kind == UNDESCRIBED)
        describe(function);
    atomic_thread_fence(memory_order_acquire); /* Another thread may have described it. */
    const struct module *home = libraries[function->home].module;
    if (!home || returns_to <= home->start || returns_to >= PEEK(home->end))
        return function->kind;
    uintptr_t callee = direct_callee(returns_to);
    if (callee >= home->start && callee < PEEK(home->end))
        return INNER;
    return function->is_taken ? DOUBTFUL : function->kind;
}

const struct site *site_for(uintptr_t returns_to, struct function *function)
{
    _Atomic uint16_t *bucket = &site_buckets[returns_to % SITE_BUCKETS];
    uint16_t number = function - functions;
    for (uint16_t next = READ(*bucket); next; next = sites[next].next)
        if (sites[next].returns_to == returns_to && sites[next].function == number)
            return &sites[next];

    /* Two threads may each add the same site, which does no harm. */
    uint32_t fresh = PEEK(site_count) < MAX_SITES ? ADD(site_count, 1) + 1 : MAX_SITES;
    if (fresh >= MAX_SITES)
        return NULL;
    struct site *site = &sites[fresh];
    *site = (struct site){returns_to, number, PEEK(*bucket), kind_of_site(returns_to, function)};
    while (!EXCHANGE(*bucket, site->next, fresh))
        continue;
    return site;
}

/* Forgets the calls from a module that has been unloaded, and those into it. */
void forget_sites(const struct module *module)
{
    for (uint32_t index = 1; index <= PEEK(site_count) && index < MAX_SITES; index++) {
        struct site *site = &sites[index];
        if (site->function == NO_FUNCTION)
            continue;
        bool is_from = site->returns_to > module->start && site->returns_to <= PEEK(module->end);
        if (is_from || libraries[functions[site->function].library].module == module) {
            forget_quick_site(site);
            site->function = NO_FUNCTION;
        }
    }
}
