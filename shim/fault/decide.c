/* Chooses what becomes of one call, and counts it. */
#include "rules.h"

#define SHARED 1 /* as a site's owner */
#define DICE_STRIDE 46 /* Any number will do, but another would change what each seed gives. */
#define POPULATE_WRITE 23 /* MADV_POPULATE_WRITE */

enum purpose { WHETHER_TO_CUT = MAX_RULES, HOW_SHORT }; /* below these: a rule's number */

uint64_t roll(enum function function, uint64_t ordinal, uint64_t purpose)
{
    uint64_t stream = mix(state->plan.seed, this_thread.lineage ?: ~this_process.lineage);
    return mix(mix(stream, purpose * DICE_STRIDE + function), ordinal);
}

static bool by_chance(uint64_t chance, const struct call *call, uint64_t purpose)
{
    return chance >= ALWAYS || roll(call->function, call->ordinal, purpose) >> 32 < chance;
}

void count(enum function function, enum outcome outcome, int amount)
{
    if (!(state->plan.options & UNCOUNTED))
        ADD(state->counts[this_thread.lineage % SHARDS][function][outcome], amount);
}

/* The log is a sparse file, so on a full disk a plain write to a new page would be SIGBUS. */
static bool has_room(const struct event *event)
{
    static uintptr_t ready; /* the last page that was found room for */
    uintptr_t page = PAGE_BYTES;
    uintptr_t first = (uintptr_t)event & -page, last = ((uintptr_t)(event + 1) - 1) & -page;
    if (first == last && last == ready)
        return true;
    if (OWN(OWN_MADVISE, KERNEL(madvise, first, last + page - first, POPULATE_WRITE)) == -EFAULT)
        return ADD(state->totals.log_holes, 1), false;
    ready = last;
    return true;
}

static void log_fault(const struct call *call, enum outcome outcome, uint64_t given)
{
    if (!state->plan.log_capacity)
        return;
    uint64_t place = ADD(state->totals.logged, 1);
    if (place >= log_room || !has_room(&state->log[place]))
        return;
    struct event *event = &state->log[place];
    event->lineage = this_thread.lineage;
    event->ordinal = this_thread.calls[call->function];
    event->asked = call->asked;
    event->given = given;
    event->fd = call->path ? -1 : call->fd;
    event->function = call->function;
    append(event->program, event->program + sizeof event->program, base_name(this_process.exe));
    __atomic_store_n(&event->outcome, outcome, __ATOMIC_RELEASE);
}

/* A call that decide() passed has met a quirk. */
void surprised(enum function function)
{
    count(function, SURPRISED, 1);
    count(function, PASSED, -1);
    log_fault(&(struct call){.function = function, .fd = -1}, SURPRISED, 0);
}

__attribute__((noinline)) static bool name_is_aimed_at(int directory, const char *name)
{
    if (matches(state->plan.paths, name))
        return true;
    char path[PATH_MAX];
    locate(directory, name, path, sizeof path);
    return matches(state->plan.paths, path);
}

static bool concerns_files(enum function function)
{
    if (function == F_CONNECT || function == F_ACCEPT)
        return false;
    return function <= F_FCLOSE || (function >= F_MMAP && function <= F_GETDENTS);
}

static bool on_chosen_path(const struct call *call)
{
    enum function function = call->function;
    if (likely(!*state->plan.paths) || !concerns_files(function))
        return true;
    if (call->path)
        return name_is_aimed_at(call->fd, call->path) ||
               (call->new_path && name_is_aimed_at(call->source, call->new_path));
    return fd_is_aimed_at(call->fd) || (is_copy(function) && fd_is_aimed_at(call->source));
}

static uint64_t find_site(struct call *call)
{
    if (!call->path && call->fd >= 0)
        call->traits |= traits_of(call->fd);
    if (is_transfer(call->function) && call->whole == PASSED)
        call->traits |= CAN_SHORTEN;
    return site_of(call->function, call->caller, call->traits);
}

static bool still_cuttable(struct call *call)
{
    return call->whole == PASSED && (call->whole = reason_to_stay_whole(call, true)) == PASSED;
}

static struct rule *rule_in(struct group *group, struct call *call, uint64_t number)
{
    for (uint32_t index = group->first_rule; index < group->first_rule + group->rules; index++) {
        struct rule *rule = &state->rules[index % MAX_RULES];
        if (rule->first <= number && number <= rule->last && by_chance(rule->chance, call, index) &&
            (rule->error || (rule->size < call->size && still_cuttable(call))))
            return rule;
    }
    return NULL;
}

/* A locked add would double what a trial adds to a call, so the first thread at a site does
 * without until a second one comes. That one pauses, for an add under way to end. */
static inline uint64_t count_hit(struct group *group)
{
    uint64_t self = (uintptr_t)&this_thread ^ this_process.lineage << 40;
    if (likely(group->owner == self))
        return increment_unlocked(&group->hits);
    if (group->owner != SHARED && !SWAP(group->owner, 0, self)) {
        __atomic_store_n(&group->owner, SHARED, __ATOMIC_SEQ_CST);
        KERNEL(sched_yield, 0);
    }
    return ADD(group->hits, 1) + 1;
}

static struct rule *fire(struct group *group, struct rule *rule, struct call *call)
{
    ADD(rule->fired, 1);
    call->aimed = group->site;
    if (!state->totals.any_fired)
        state->totals.any_fired = true;
    bool is_single = call->aimed || rule->first == rule->last || state->plan.options & DEBUG;
    on_rule_fired(is_single && SWAP(group->has_stack, 0, 1) && record_stack(call, rule->error));
    return rule;
}

/* Returns whether rules without a site pass the call by, and don't count it. They spare the
 * message that tells of a failure, and the files that libc reads before the program's own. */
static bool is_incidental(const struct call *call)
{
    return call->indirect && !*state->plan.paths && (call->fd == 2 || call->traits & LIBCS_OWN);
}

static struct rule *rule_for(struct call *call)
{
    uint64_t site = 0;
    bool live = false;
    const struct group *end = state->groups + state->plan.groups % (MAX_GROUPS + 1);
    for (struct group *group = state->groups; group < end; group++) {
        if (group->function != call->function || (group->site && group->hits >= group->last))
            continue;
        live = true;
        uint64_t number = call->ordinal;
        if (group->site) {
            if (!may_be(group->site, call->caller))
                continue;
            site = site ?: find_site(call);
            if (site != group->site)
                continue;
            number = count_hit(group);
        } else if (is_incidental(call)) {
            continue;
        }
        struct rule *rule = rule_in(group, call, number);
        if (rule)
            return fire(group, rule, call);
    }
    if (!live && state->plan.options & UNCOUNTED)
        idle[call->function] = true;
    return NULL;
}

/* The lesser of two even draws of the bit length: half of the cuts of 64 KB are under 32 bytes,
 * so that a read of a small message into a large buffer does come out short. */
static size_t shorter(const struct call *call)
{
    if (!state->plan.seed)
        return 1;
    uint64_t dice = roll(call->function, call->ordinal, HOW_SHORT), most = call->size - 1;
    unsigned widths = 64 - __builtin_clzll(most);
    unsigned one = (dice & 0xffff) % widths, other = (dice >> 16 & 0xffff) % widths;
    uint64_t low = 1ull << (one < other ? one : other);
    return low + (dice >> 32) % (most - low + 1 < low ? most - low + 1 : low);
}

/* Returns the errno to fail with, or 0. A transfer that is to be cut has its size lowered. */
int decide(struct call *call)
{
    enum function function = call->function;
    if (this_thread.busy) /* the unwinder is calling, or a signal has interrupted it */
        return count(function, PASSED, 1), 0;
    if (!on_chosen_path(call))
        return count(function, OTHER_PATH, 1), 0;
    call->asked = call->size;
    call->ordinal = this_thread.calls[function] += !is_incidental(call);
    if (is_transfer(function))
        call->whole = reason_to_stay_whole(call, false);
    if (state->plan.options & SURVEY)
        record_site(find_site(call), call);
    else if (state->plan.options & FIND_OUTPUT && !state->totals.output_found &&
             (call->fd == 1 || prepares_stdout(function)))
        record_full_stdout(call);

    enum outcome outcome = PASSED;
    const struct rule *rule = rule_for(call);
    if (rule && rule->error) {
        count(function, FAILED, 1);
        log_fault(call, FAILED, rule->error);
        return rule->error;
    } else if (rule) {
        size_t size = *(volatile const uint32_t *)&rule->size;
        call->size = size < call->size ? size : call->size;
        outcome = SHORTENED;
    } else if (is_transfer(function) && state->plan.shortened >> function & 1) {
        /* Numbered apart, so that wake-ups on an eventfd don't shift a stream's faults. */
        uint64_t *transfers = &this_thread.transfers[call->indirect][function];
        call->ordinal = (*transfers += call->whole == PASSED) + ((uint64_t)call->indirect << 48);
        if (call->whole == PASSED && by_chance(state->plan.short_chance, call, WHETHER_TO_CUT) &&
            still_cuttable(call)) {
            call->size = shorter(call);
            outcome = SHORTENED;
        } else {
            outcome = call->whole;
        }
    }
    call->cut = outcome == SHORTENED;
    count(function, outcome, 1);
    return 0;
}

/* After a transfer that was cut: the cut is a fault only if the transfer reached it. */
void settle(const struct call *call, ssize_t result)
{
    if (result == (ssize_t)call->size)
        return log_fault(call, SHORTENED, call->size);
    count(call->function, LESS_THERE, 1);
    count(call->function, SHORTENED, -1);
}

/* What decide() comes to in a hunt's trial of one call, in a fraction of the time: a program may
 * allocate millions of times on the way there. */
static int error_in_trial(enum function function, void *caller)
{
    struct group *group = state->groups;
    if (group->hits >= group->last)
        return idle[function] = true, 0;
    if (!may_be(group->site, caller) || this_thread.busy ||
        site_of(function, caller, 0) != group->site || count_hit(group) != group->last)
        return 0;
    return fire(group, state->rules, &(struct call){function, caller, .fd = -1})->error;
}

__attribute__((noinline)) static int error_by_plan(enum function function, void *caller)
{
    return decide(&(struct call){function, caller, .fd = -1});
}

/* For a call that has no file. */
int plain_error(enum function function, void *caller)
{
    return state->plan.options & ONE_CALL ? error_in_trial(function, caller)
                                          : error_by_plan(function, caller);
}
