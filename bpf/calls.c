/* Counts the calls that enter a library from outside, and times them in two ways: from entry to
 * exit, and by samples of the CPU clock. bpfsee/analysis/calls/times.py chooses between those. */

#define MAX_OPEN_CALLS 16
#define NOISE_NS 700
#define MOST_CALLER_FRAMES 32
#define LONGEST_WAY_BACK_NS 50000 /* from a probe's handler to the program */
#define WRAPPED (1ULL << 32) /* marks a jump from the fault shim */

struct total_key {
    u32 image;
    u32 function;
    u64 caller; /* a frame, with --callers */
    u64 stack;  /* from that frame on, if its file holds code of a standard library */
};

struct open_call {
    u64 return_slot;
    u64 returns_to;
    u64 began_ns;
    u64 probes_ns; /* the thread's, when it began */
    u64 hits;      /* likewise */
    u64 queued_ns; /* likewise */
    u64 sleeps;    /* likewise */
    u64 held_ns;   /* likewise */
    u64 sampled_ns;
    u64 bytes_each;
    u32 library;
    u32 noise_ns; /* its own probes can be this much slower than usual, when caches are cold */
    struct total_key key;
};

/* The latest call of a function that has no exit probes. It may have returned. */
struct exitless_call {
    u64 return_slot;
    u64 returns_to;
    u64 code_start, code_size; /* of its library */
    struct total_key key;
};

/* The latest hit. The thread goes on at one of three addresses. */
struct trap {
    u64 at_ns;
    u64 next, target, returns_to;
};

#if CALLERS || FAULTS
#include "stacks.h"
#endif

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
    struct exitless_call exitless;
    struct trap trap;
#if CALLERS
    struct walk walk;
#endif
};

struct site_role {
    u32 kind;
    u32 function;
    u32 cost_ns;
    s32 to_next, to_target; /* how far the instruction is from those that can follow it */
    u32 may_return;         /* the instruction is a return */
    u32 library;
    u32 address;            /* the site's, in its file */
    u32 own_start, own_end; /* the library's code */
    u8 timing;
    u8 in_tables; /* the library itself calls it through pointers */
    u8 bytes_argument;
    u8 bytes_from_result;
    u8 has_strays;
};

struct thread;
static __always_inline void forget_open_calls(struct thread *t);
static __always_inline void discount_hold(struct thread *t, u64 ns);
#define ON_EXEC forget_open_calls
#define ON_RELEASE discount_hold

#include "sites.h"

/* `Counters` in bpfsee/analysis/calls/records.py explains the fields. */
struct total {
    u64 calls;
    u64 doubtful_calls;
    u64 bytes;
    u64 timed_calls;
    u64 long_calls;
    u64 nested_calls;
    u64 raw_ns;
    u64 overhead_ns;
    u64 queued_ns;
    u64 asleep_ns;
    u64 sampled_timed_ns;
    u64 sampled_untimed_ns;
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
/* With --callers: the files of C++ and Rust, by the number that their frames have. */
BPF_F_TABLE("hash", u32, u8, walked_modules, 1 << 14, BPF_F_NO_PREALLOC);

static __always_inline void forget_open_calls(struct thread *t)
{
    t->state.open_count = t->state.jump.slot = t->state.earlier_jump.slot = 0;
    t->state.exitless.return_slot = 0;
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

static __always_inline u64 times_slept(void)
{
    return typed_field(u64, bpf_get_current_task_btf(), task_struct__nvcsw);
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
    u64 address = returns_to - (ctx->REG_PC - role->address);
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

static __always_inline void end_call(struct thread_state *s, u64 return_slot, s64 result,
                                     bool has_result);

#if CALLERS
static __always_inline void find_caller(struct total_key *key, struct pt_regs *ctx, struct walk *w,
                                        u32 layout, u64 return_slot, u64 returns_to)
{
    u64 rule;
    key->caller = frame_at(layout, returns_to - 1, &rule);
    u32 module = key->caller >> 32;
    if (!walked_modules.lookup(&module))
        return;
    take_callers(&w->registers, ctx, return_slot, returns_to);
    begin_walk(w, layout);
    bpf_loop(MOST_CALLER_FRAMES / FRAMES_A_CALL, CALLBACK(walk_some_frames), &w, 0);
    key->stack = end_walk(w);
}
#endif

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
    u64 returns_to = return_address(ctx, user_word(return_slot));
    struct open_call *outer = make_room(s, return_slot, returns_to, role->function);
    if (!INTERNAL && outer && role->in_tables && outer->library == role->library)
        return; /* a jump through a table */
    enum origin origin = origin_of(ctx, role, returns_to, image);
    if (origin == INSIDE)
        return;
    struct total_key key = {t->process.image, role->function};
#if CALLERS
    find_caller(&key, ctx, &s->walk, image ? image->layout : 0, return_slot, returns_to);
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

    if (TIMING && role->timing == TIMING_BY_SAMPLES) {
        if (outer) /* No exit probe will end the function that has jumped here. */
            end_call(s, return_slot, 0, false);
        bool is_wrapper = role->kind == SITE_WRAPPER; /* It lies outside the library. */
        s->exitless = (struct exitless_call){
            .return_slot = return_slot,
            .returns_to = returns_to,
            .code_start = is_wrapper ? 0 : ctx->REG_PC - role->address + role->own_start,
            .code_size = is_wrapper ? ~0ULL : role->own_end - role->own_start,
            .key = key,
        };
        return;
    }
    s->exitless.return_slot = 0;
    u64 open_count = s->open_count;
    if (!TIMING || role->timing != TIMING_BY_EXITS || open_count >= MAX_OPEN_CALLS)
        return;
    struct open_call *call = &s->open[open_count];
    s->open_count = open_count + 1;
    call->key = key;
    call->library = role->library;
    call->noise_ns = NOISE_NS + 3 * role->cost_ns;
    call->return_slot = return_slot;
    call->returns_to = returns_to;
    call->bytes_each = role->bytes_from_result ? bytes : 0;
    call->probes_ns = s->probes_ns;
    call->hits = s->hits;
    call->queued_ns = time_queued();
    call->sleeps = times_slept();
    call->held_ns = s->held_ns;
    call->sampled_ns = 0;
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
    /* A hold is out of the time already, with the waits for a CPU inside it. */
    u64 queued_ns = s->held_ns == call->held_ns ? time_queued() - call->queued_ns : 0;
    add(total->timed_calls, 1);
    add(total->raw_ns, raw_ns);
    add(total->overhead_ns, probes_ns);
    if (queued_ns)
        add(total->queued_ns, queued_ns);
    if (call->sampled_ns)
        add(total->sampled_timed_ns, call->sampled_ns);
    s64 asleep_ns = raw_ns - probes_ns - queued_ns - call->sampled_ns;
    if (asleep_ns > 0 && times_slept() != call->sleeps) {
        add(total->asleep_ns, asleep_ns);
        if (s->open_count) /* The run's total has it now, as it has the samples. */
            s->open[(s->open_count - 1) % MAX_OPEN_CALLS].sampled_ns += asleep_ns;
    }
    if (raw_ns > probes_ns + probes_ns / 2 + queued_ns + call->noise_ns)
        add(total->long_calls, 1);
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
    u64 return_slot = ctx->REG_SP + site->return_slot;
    u32 kind = site->role.kind;
    if (kind == SITE_ENTRY || kind == SITE_WRAPPER)
        begin_call(ctx, t, &site->role, return_slot);
    else if (kind == SITE_JUMP && is_on_path(site, ctx))
        mark_jump(s, return_slot, site->role.function);
    if (TIMING && kind != SITE_JUMP && is_on_path(site, ctx))
        end_call(s, return_slot, result_in(ctx, site->result), site->result != NO_RESULT);
    s->probes_ns += site->role.cost_ns;
    s->hits++;
    if (TIMING)
        s->trap = (struct trap){
            .at_ns = bpf_ktime_get_ns(),
            .next = ctx->REG_PC + site->role.to_next,
            .target = ctx->REG_PC + site->role.to_target,
            .returns_to = site->role.may_return ? return_address(ctx, user_word(ctx->REG_SP)) : 0,
        };
}

/* Whether a thread is on its way back from a probe. Interrupts are off for the last part of that,
 * so a sample from there arrives at the next instruction of the program. */
static __always_inline bool is_leaving(struct trap *trap, struct pt_regs *user)
{
    u64 pc = user->REG_PC;
    bool follows = pc == trap->next || pc == trap->target || pc == trap->returns_to;
    return follows && bpf_ktime_get_ns() - trap->at_ns < LONGEST_WAY_BACK_NS;
}

/* A call that has ended has its slot below the stack pointer, or another call's address there. */
static __always_inline bool is_running(u64 return_slot, u64 returns_to, struct pt_regs *user)
{
    return user->REG_SP <= return_slot && still_returns_to(user, return_slot, returns_to);
}

static __always_inline void charge(struct total_key *key)
{
    struct total *total = total_of(key);
    if (total)
        add(total->sampled_untimed_ns, PERIOD_NS);
}

/* Charges a sample to the whole run, and to every call that the thread is in. */
int on_sample(struct pt_regs *ctx)
{
    void *task = bpf_get_current_task_btf();
    struct control *c = get_control();
    if (!c || !c->armed || !kernel_field(u64, task, task_struct__mm))
        return 0;
    /* This may interrupt a probe that is enrolling the thread, so it must not enrol one itself. */
    u32 pid = current_pid(c);
    struct process *p = processes.lookup(&pid);
    struct thread *t = known_thread();
    struct pt_regs *user = (struct pt_regs *)bpf_task_pt_regs(task);
    if (!p || p->waiting || is_at_breakpoint(ctx, user) || (t && is_leaving(&t->state.trap, user)))
        return 0;
    struct total_key key = {p->image, WHOLE_RUN};
    charge(&key);
    if (!t)
        return 0;

    struct thread_state *s = &t->state;
    struct exitless_call *last = &s->exitless;
    key = last->key;
    if (user->REG_PC - last->code_start < last->code_size &&
        is_running(last->return_slot, last->returns_to, user))
        charge(&key);
    for (u64 depth = 0; depth < MAX_OPEN_CALLS && depth < s->open_count; depth++) {
        struct open_call *call = &s->open[depth];
        if (is_running(call->return_slot, call->returns_to, user))
            call->sampled_ns += PERIOD_NS;
    }
    return 0;
}
