/* Counts and times the calls that enter a library from outside. */

#define MAX_OPEN_CALLS 16
#define NOISE_NS 700
/* A pure function that has been too short to time this often is then timed on one call in 32. */
#define CALLS_BEFORE_THINNING 65536
#define THINNING_BITS 5
#define MOST_BYTES_THINNED 1024
#define WRAPPED (1ULL << 32) /* marks a jump from the fault shim */

struct total_key {
    u32 image;
    u32 function;
    u64 caller; /* a frame, with --callers */
};

struct open_call {
    u64 return_slot;
    u64 returns_to;
    u64 began_ns;
    u64 probes_ns; /* the thread's, when it began */
    u64 hits;      /* likewise */
    u64 queued_ns; /* likewise */
    u64 bytes_each;
    u64 weight; /* how many calls it is timed for */
    u32 library;
    u32 noise_ns; /* its own probes can be this much slower than usual, when caches are cold */
    struct total_key key;
};

/* The library is jumping to one of its own functions, with this return slot. */
struct jump {
    u64 slot;
    u64 function;
};

struct thread_state {
    u64 probes_ns; /* what our probes have cost this thread so far */
    u64 held_ns;
    u64 hits;
    struct jump jump;
    struct jump earlier_jump; /* a signal came between it and its landing, or it lands on a jump */
    u64 open_count;
    struct open_call open[MAX_OPEN_CALLS];
};

struct site_role {
    u32 kind;
    u32 function;
    u32 library;
    u32 address; /* the site's, in its file */
    u32 own_start, own_end; /* the library's code */
    u32 cost_ns;
    u8 is_timed;
    u8 in_tables; /* the library itself calls it through pointers */
    u8 bytes_argument;
    u8 bytes_from_result;
    u8 has_strays;
    u8 is_pure; /* it can't block or call back */
};

struct thread;
static __always_inline void forget_open_calls(struct thread *t);
static __always_inline void discount_hold(struct thread *t, u64 ns);
#define ON_EXEC forget_open_calls
#define ON_RELEASE discount_hold

#include "sites.h"
#if CALLERS || FAULTS
#include "stacks.h"
#endif

struct total {
    u64 calls;
    u64 doubtful_calls; /* not counted, as they may be the library's own */
    u64 bytes;
    u64 timed_calls;
    u64 thinned_calls; /* those of them that stand for others too */
    u64 long_calls;   /* those that stand out from the probes' noise */
    u64 nested_calls; /* those inside which other probes fired */
    u64 raw_ns;
    u64 probes_ns; /* the part of raw_ns that is ours */
    u64 queued_ns; /* the part spent waiting for a CPU */
};

struct bar_key {
    u32 image;
    u32 function;
    u64 bar;
};

struct return_place {
    u32 owner; /* a library or a function */
    u32 address;
};

enum origin { INSIDE, OUTSIDE, DOUBTFUL };

BPF_F_TABLE("hash", struct total_key, struct total, totals, MAX_ROWS, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", struct bar_key, u64, bars, HISTOGRAM ? MAX_ROWS : 1, BPF_F_NO_PREALLOC);
/* Where a library resumes after running a function that it was handed. */
BPF_F_TABLE("hash", struct return_place, u8, callback_returns, 1 << 17, BPF_F_NO_PREALLOC);
/* Those of them at which it may have handed this function to itself; true if the target can hand
 * it functions there too. */
BPF_F_TABLE("hash", struct return_place, u8, own_returns, 1 << 17, BPF_F_NO_PREALLOC);
/* In a static program: the calls that the library makes from outside its main run of code. */
BPF_F_TABLE("hash", struct return_place, u8, stray_returns, 1 << 17, BPF_F_NO_PREALLOC);
/* Under faults: the shim and the libraries behind it, by the number that their frames have. */
BPF_HASH(frame_modules, u32, u32, 256);

static __always_inline void forget_open_calls(struct thread *t)
{
    t->state.open_count = t->state.jump.slot = t->state.earlier_jump.slot = 0;
}

static __always_inline void discount_hold(struct thread *t, u64 ns)
{
    t->state.held_ns += ns;
    t->state.hits++;
}

/* A clock that stands still while bpfsee holds the thread. */
static __always_inline u64 thread_clock(struct thread_state *s)
{
    return bpf_ktime_get_ns() - s->held_ns;
}

static __always_inline u64 time_queued(void)
{
    return RUN_DELAY_OFFSET ? typed_field(u64, bpf_get_current_task_btf(), RUN_DELAY_OFFSET) : 0;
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

static __always_inline void mark_jump(struct thread_state *s, u64 slot, u64 function)
{
    if (s->jump.slot && (s->jump.slot != slot || s->jump.function != function))
        s->earlier_jump = s->jump;
    s->jump = (struct jump){slot, function};
}

static __always_inline bool take_jump(struct jump *jump, u64 slot, u64 function)
{
    if (jump->slot != slot || jump->function != function)
        return false;
    jump->slot = 0;
    return true;
}

static __always_inline bool lands_jump(struct thread_state *s, u64 slot, u64 function)
{
    return take_jump(&s->jump, slot, function) || take_jump(&s->earlier_jump, slot, function);
}

/* A return address inside the library means an inner call, unless a callback made a tail call. */
static __always_inline enum origin origin_of(struct pt_regs *ctx, struct site_role *role,
                                             u64 returns_to, struct image *image)
{
    u64 address = returns_to - (ctx->ip - role->address);
#if FAULTS
    u64 rule, frame = frame_at(image ? image->layout : 0, returns_to - 1, &rule);
    u32 number = frame >> 32;
    u32 *module = frame_modules.lookup(&number);
    if (module && *module == SHIM)
        return INSIDE;
    if (role->kind == SITE_WRAPPER) /* it is in another file than the library that it stands for */
        address = module && *module == role->library ? (u32)frame + 1 : ~0ULL;
#endif
    if (INTERNAL)
        return OUTSIDE;
    if (address - role->own_start < role->own_end - role->own_start) {
        struct return_place place = {role->library, address}, own = {role->function, address};
        if (!callback_returns.lookup(&place))
            return INSIDE;
        u8 *is_shared = own_returns.lookup(&own);
        if (is_shared)
            return *is_shared ? DOUBTFUL : INSIDE;
        return role->in_tables ? DOUBTFUL : OUTSIDE;
    }
    struct return_place stray = {role->library, address};
    if (role->has_strays && !(address >> 32) && stray_returns.lookup(&stray))
        return INSIDE;
    /* The loader is a part of libc in all but its file. */
    u64 loader_start = image ? image->loader_start : 0;
    if (!loader_start || returns_to - loader_start >= image->loader_size)
        return OUTSIDE;
    struct return_place place = {image->loader, returns_to - loader_start};
    return callback_returns.lookup(&place) ? OUTSIDE : INSIDE;
}

/* Drops the calls that longjmp or an exception left, which are at or below the new one. Gives the
 * call that is making the new one as its tail call, if any. */
static __always_inline struct open_call *make_room(struct thread_state *s, u64 return_slot,
                                                   u64 returns_to, u32 function)
{
    for (int dropped = 0; TIMING && dropped < MAX_OPEN_CALLS; dropped++) {
        u64 open_count = s->open_count;
        struct open_call *call = &s->open[(open_count - 1) % MAX_OPEN_CALLS];
        if (!open_count || call->return_slot > return_slot)
            break;
        bool returns_alike = call->returns_to == returns_to;
        if (call->return_slot == return_slot && returns_alike && call->key.function != function)
            return call;
        s->open_count = open_count - 1;
    }
    return NULL;
}

/* 0 if this call need not be timed. */
static __always_inline u64 weight_of(struct site_role *role, struct total *total, u64 bytes)
{
    u64 timed = total->timed_calls;
    if (HISTOGRAM || !role->is_pure || timed < CALLS_BEFORE_THINNING || bytes > MOST_BYTES_THINNED ||
        total->long_calls > timed / 64)
        return 1;
    /* Scrambled, so as not to keep step with a loop. */
    return total->calls * 0x9e3779b97f4a7c15 >> (64 - THINNING_BITS) ? 0 : 1 << THINNING_BITS;
}

static __always_inline void begin_call(struct pt_regs *ctx, struct thread *t,
                                       struct site_role *role, u64 return_slot)
{
    struct thread_state *s = &t->state;
    if (FAULTS && role->kind == SITE_ENTRY && lands_jump(s, return_slot, WRAPPED | role->function))
        return;
    bool is_jump = lands_jump(s, return_slot, role->function);
    if (FAULTS && role->kind == SITE_WRAPPER) /* it may end in a jump to the real function */
        mark_jump(s, return_slot, WRAPPED | role->function);
    if (is_jump)
        return;

    struct image *image = image_of(t);
    u64 returns_to = user_word(return_slot);
    struct open_call *outer = make_room(s, return_slot, returns_to, role->function);
    if (!INTERNAL && outer && role->in_tables && outer->library == role->library)
        return; /* a jump through a table */
    enum origin origin = origin_of(ctx, role, returns_to, image);
    if (origin == INSIDE)
        return;
    struct total_key key = {t->process.image, role->function, 0};
#if CALLERS
    u64 rule;
    if (outer)
        returns_to = outer->returns_to;
    key.caller = frame_at(image ? image->layout : 0, returns_to - 1, &rule);
#endif
    struct total *total = total_of(&key);
    if (!total)
        return;
    if (origin == DOUBTFUL) {
        add(total->doubtful_calls, 1);
        return;
    }
    add(total->calls, 1);
    u64 bytes = role->bytes_argument ? argument(ctx, role->bytes_argument) : 1;
    if (role->bytes_argument && !role->bytes_from_result)
        add(total->bytes, bytes);

    u64 open_count = s->open_count;
    u64 weight = weight_of(role, total, bytes);
    if (!TIMING || !role->is_timed || !weight || open_count >= MAX_OPEN_CALLS)
        return;
    struct open_call *call = &s->open[open_count];
    s->open_count = open_count + 1;
    call->key = key;
    call->weight = weight;
    call->library = role->library;
    call->noise_ns = NOISE_NS + 3 * role->cost_ns;
    call->return_slot = return_slot;
    call->returns_to = returns_to;
    call->bytes_each = role->bytes_from_result ? bytes : 0;
    call->probes_ns = s->probes_ns;
    call->hits = s->hits;
    call->queued_ns = time_queued();
    call->began_ns = thread_clock(s);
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
    u64 queued_ns = time_queued() - call->queued_ns;
    u64 weight = call->weight;
    add(total->timed_calls, weight);
    add(total->raw_ns, raw_ns * weight);
    add(total->probes_ns, probes_ns * weight);
    if (weight > 1)
        add(total->thinned_calls, weight);
    if (queued_ns)
        add(total->queued_ns, queued_ns * weight);
    if (raw_ns > probes_ns + probes_ns / 2 + queued_ns + call->noise_ns)
        add(total->long_calls, weight);
    if (s->hits - call->hits > 1)
        add(total->nested_calls, 1);
    if (result > 0 && call->bytes_each)
        add(total->bytes, result * call->bytes_each);
    if (HISTOGRAM)
        count_bar(&key, raw_ns > probes_ns ? raw_ns - probes_ns : 0);
}

/* Exits belong to no one function: they end whichever open calls have their return slot. A tail
 * call into another library makes that two. A call that needs its result has exits that see it, so
 * it passes by those that don't: in musl, all system calls end in the same code. */
static __always_inline void end_call(struct thread_state *s, u64 return_slot, s64 result,
                                     bool has_result)
{
    u64 now_ns = thread_clock(s);
    for (int looked = 0; looked < MAX_OPEN_CALLS; looked++) {
        u64 open_count = s->open_count;
        struct open_call *call = &s->open[(open_count - 1) % MAX_OPEN_CALLS];
        if (!open_count || call->return_slot > return_slot)
            return;
        if (call->return_slot == return_slot && call->bytes_each && !has_result)
            return;
        s->open_count = open_count - 1;
        if (call->return_slot == return_slot)
            account(s, call, now_ns, result);
    }
}

static __always_inline void hit(struct pt_regs *ctx, struct thread *t, struct site *site)
{
    struct thread_state *s = &t->state;
    u64 return_slot = ctx->sp + site->return_slot;
    u32 kind = site->role.kind;
    if (kind == SITE_ENTRY || kind == SITE_WRAPPER)
        begin_call(ctx, t, &site->role, return_slot);
    else if (kind == SITE_JUMP && is_on_path(site, ctx))
        mark_jump(s, return_slot, site->role.function);
    if (TIMING && kind != SITE_JUMP && is_on_path(site, ctx))
        end_call(s, return_slot, result_in(ctx, site->result), site->result != NO_RESULT);
    s->probes_ns += site->role.cost_ns;
    s->hits++;
}
