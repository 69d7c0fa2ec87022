/* Counts and times the calls that enter a library from outside. */

#define MAX_OPEN_CALLS 16
#define NOISE_NS 700

struct total_key {
    u32 image;
    u32 function;
    u64 caller; /* a frame, with --callers */
};

struct open_call {
    u64 return_slot;
    u64 began_ns;
    u64 probes_ns; /* the thread's, when it began */
    u64 hits;      /* likewise */
    u64 bytes_each;
    struct total_key key;
};

struct thread_state {
    u64 probes_ns; /* what our probes have cost this thread so far */
    u64 hits;
    u64 jump_slot; /* the library is jumping to one of its own functions, with this return slot */
    u32 jump_function;
    u32 open_count;
    struct open_call open[MAX_OPEN_CALLS];
};

struct site_role {
    u32 kind;
    u32 function;
    u32 library;
    u32 address; /* the site's, in the library's file */
    u32 own_start, own_end; /* the library's code */
    u32 cost_ns;
    u8 is_timed;
    u8 in_tables; /* the library itself calls it through pointers */
    u8 bytes_argument;
    u8 bytes_from_result;
};

struct thread;
static __always_inline void forget_open_calls(struct thread *t);
#define ON_EXEC forget_open_calls

#include "sites.h"
#if CALLERS
#include "stacks.h"
#endif

struct total {
    u64 calls;
    u64 bytes;
    u64 timed_calls;
    u64 long_calls;   /* those that stand out from the probes' noise */
    u64 nested_calls; /* those inside which other probes fired */
    u64 raw_ns;
    u64 probes_ns; /* the part of raw_ns that is ours */
};

struct bar_key {
    u32 image;
    u32 function;
    u64 bar;
};

struct callback_return {
    u32 library;
    u32 address;
};

BPF_F_TABLE("hash", struct total_key, struct total, totals, MAX_ROWS, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", struct bar_key, u64, bars, HISTOGRAM ? MAX_ROWS : 1, BPF_F_NO_PREALLOC);
/* Where a library resumes after running a function that it was handed. */
BPF_F_TABLE("hash", struct callback_return, u8, callback_returns, 1 << 17, BPF_F_NO_PREALLOC);

static __always_inline void forget_open_calls(struct thread *t)
{
    t->state.open_count = 0;
    t->state.jump_slot = 0;
}

static __always_inline struct total *total_of(struct total_key *key)
{
    struct total *total = totals.lookup(key);
    if (total)
        return total;
    struct total empty = {};
    totals.insert(key, &empty);
    total = totals.lookup(key);
    if (!total)
        lose(LOSS_ROW);
    return total;
}

/* A return address inside the library means an inner call, unless a callback made a tail call. */
static __always_inline bool is_from_outside(struct site_role *role, u64 base, u64 returns_to,
                                            struct image *image)
{
    struct callback_return place = {role->library, returns_to - base};
    if (returns_to - base - role->own_start < role->own_end - role->own_start)
        return !role->in_tables && callback_returns.lookup(&place);
    /* The loader is a part of libc in all but its file. */
    u64 loader_start = image ? image->loader_start : 0;
    if (!loader_start || returns_to - loader_start >= image->loader_size)
        return true;
    place = (struct callback_return){image->loader, returns_to - loader_start};
    return callback_returns.lookup(&place);
}

static __always_inline void begin_call(struct pt_regs *ctx, struct thread *t,
                                       struct site_role *role, u64 return_slot)
{
    struct thread_state *s = &t->state;
    bool is_jump = s->jump_slot == return_slot && s->jump_function == role->function;
    if (is_jump)
        s->jump_slot = 0;
    u64 open_count = s->open_count;
    /* Calls that longjmp or an exception left are at or below this one. */
    for (int dropped = 0; TIMING && !is_jump && dropped < MAX_OPEN_CALLS; dropped++) {
        if (!open_count || s->open[(open_count - 1) % MAX_OPEN_CALLS].return_slot > return_slot)
            break;
        s->open_count = --open_count;
    }

    struct image *image = image_of(t);
    u64 returns_to = user_word(return_slot);
    u64 base = ctx->ip - role->address;
    if (is_jump || !(INTERNAL || is_from_outside(role, base, returns_to, image)))
        return;
    struct total_key key = {t->process.image, role->function, 0};
#if CALLERS
    u64 rule;
    key.caller = frame_at(image ? image->layout : 0, returns_to - 1, &rule);
#endif
    struct total *total = total_of(&key);
    if (!total)
        return;
    add(total->calls, 1);
    u64 bytes = role->bytes_argument ? argument(ctx, role->bytes_argument) : 1;
    if (role->bytes_argument && !role->bytes_from_result)
        add(total->bytes, bytes);

    if (!TIMING || !role->is_timed || open_count >= MAX_OPEN_CALLS)
        return;
    struct open_call *call = &s->open[open_count];
    s->open_count = open_count + 1;
    call->key = key;
    call->return_slot = return_slot;
    call->bytes_each = role->bytes_from_result ? bytes : 0;
    call->probes_ns = s->probes_ns;
    call->hits = s->hits;
    call->began_ns = bpf_ktime_get_ns();
}

static __always_inline void count_bar(struct total_key *call, u64 ns)
{
    struct bar_key key = {call->image, call->function, bar_of(ns)};
    u64 zero = 0;
    u64 *count = bars.lookup_or_try_init(&key, &zero);
    if (count)
        add(*count, 1);
    else
        lose(LOSS_ROW);
}

static __always_inline void account(struct thread_state *s, struct open_call *call, u64 now_ns,
                                    s64 result)
{
    struct total_key key = call->key;
    struct total *total = total_of(&key);
    if (!total)
        return;
    /* The second half of the entry's trap, and the first half of the exit's, make one whole. */
    u64 probes_ns = s->probes_ns - call->probes_ns;
    u64 raw_ns = now_ns - call->began_ns;
    add(total->timed_calls, 1);
    add(total->raw_ns, raw_ns);
    add(total->probes_ns, probes_ns);
    if (raw_ns > probes_ns + probes_ns / 2 + NOISE_NS)
        add(total->long_calls, 1);
    if (s->hits - call->hits > 1)
        add(total->nested_calls, 1);
    if (result > 0 && call->bytes_each)
        add(total->bytes, result * call->bytes_each);
    if (HISTOGRAM)
        count_bar(&key, raw_ns > probes_ns ? raw_ns - probes_ns : 0);
}

/* Exits belong to no one function: they end whichever open calls have their return slot. With
 * --internal, a tail call makes that two. */
static __always_inline void end_call(struct thread_state *s, u64 return_slot, s64 result)
{
    u64 now_ns = bpf_ktime_get_ns();
    for (int looked = 0; looked < MAX_OPEN_CALLS; looked++) {
        u64 open_count = s->open_count;
        struct open_call *call = &s->open[(open_count - 1) % MAX_OPEN_CALLS];
        if (!open_count || call->return_slot > return_slot)
            return;
        s->open_count = open_count - 1;
        if (call->return_slot == return_slot) {
            account(s, call, now_ns, result);
            if (!INTERNAL)
                return;
        }
    }
}

int on_site(struct pt_regs *ctx)
{
    struct control *c = get_control();
    struct thread *t = current_thread(c);
    struct site *site = t ? site_of(ctx, t, c) : NULL;
    if (!site)
        return 0;
    struct thread_state *s = &t->state;
    u64 return_slot = ctx->sp + site->return_slot;
    if (site->role.kind == SITE_ENTRY) {
        begin_call(ctx, t, &site->role, return_slot);
    } else if (site->role.kind == SITE_JUMP && is_on_path(site, ctx)) {
        s->jump_slot = return_slot;
        s->jump_function = site->role.function;
    } else if (TIMING && is_on_path(site, ctx)) {
        end_call(s, return_slot, ctx->ax);
    }
    s->probes_ns += site->role.cost_ns;
    s->hits++;
    return 0;
}
