/* The slow way through a call: it makes the thread's rows, and reads the clock. */
#include "calls.h"

#include <time.h>

/* Once so many calls of a function have been this short on average, samples alone time it. */
#define CALLS_TO_JUDGE_BY 128
#define SHORT_NS 1000
#define NOISE_NS 200
#define FEW_BUCKETS 128 /* for rows that aren't split by caller; each page costs a fault */

_Static_assert(offsetof(struct thread, quick_row) == THREAD_QUICK_ROW &&
                   offsetof(struct thread, latest_slot) == THREAD_LATEST_SLOT &&
                   offsetof(struct thread, plain_rows) == THREAD_PLAIN_ROWS &&
                   offsetof(struct thread, quick_rows) == THREAD_QUICK_ROWS &&
                   offsetof(struct row, bytes) == ROW_BYTES &&
                   sizeof(struct site) == STUB_BYTES && MAX_SITES == RETURN_STUBS,
               "stubs.S relies on these");

/* A record is this process's only if the image is. In a new child it is still the parent's. */
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))
static struct thread no_thread;
THREAD_LOCAL struct thread *this_thread = &no_thread;
static THREAD_LOCAL const struct image *threads_image;

static const struct module *vdso;
static int (*vdso_clock)(clockid_t, struct timespec *); /* It can't be interposed or faulted. */
static uint64_t clock_ns;                               /* what reading it takes */

static uint64_t now_ns(void)
{
    struct timespec now;
    vdso_clock(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void find_clock(void)
{
    for (const struct module *each = modules; each < modules + module_count && !vdso; each++)
        vdso = after(each->map->l_name, "linux-vdso") ? each : NULL;
    const Elf64_Sym *symbol = vdso ? exported_function(vdso, VDSO_CLOCK) : NULL;
    if (!symbol || !plan->reads_clock)
        return;
    vdso_clock = (void *)(vdso->bias + symbol->st_value);
    clock_ns = UINT64_MAX;
    for (int round = 0; round < 16; round++) {
        uint64_t began = now_ns(), spent = now_ns() - began;
        clock_ns = spent < clock_ns ? spent : clock_ns;
    }
}

bool is_in_vdso(uintptr_t address) { return vdso && address >= vdso->start && address < vdso->end; }

/* A thread takes over the record of one that has ended at the same address, so that a program that
 * starts threads without end needs only as many records as run at once. */
COLD static struct thread *enrol(struct image *image)
{
    struct thread *thread = NULL;
    for (uint32_t next = READ(image->recorder); next && !thread;) {
        struct thread *each = referent(next);
        thread = each->thread_pointer == thread_pointer() ? each : NULL;
        next = each->previous;
    }
    if (!thread && (thread = allocate((sizeof *thread + 63) & -64))) {
        thread->thread_pointer = thread_pointer();
        thread->arena = (uintptr_t)state;
        thread->previous = PEEK(image->recorder);
        while (!EXCHANGE(image->recorder, thread->previous, reference_to(thread)))
            continue;
    }
    if (!thread)
        return NULL;
    thread->quick_row = thread->open_count = 0;
    thread->tid = KERNEL(gettid, 0);
    this_thread = thread;
    atomic_signal_fence(memory_order_release);
    threads_image = image;
    return thread;
}

COLD static struct row *new_row(struct thread *thread, const struct function *function,
                                _Atomic uint32_t *bucket, uint64_t key, const struct stack *stack)
{
    const char *name = name_of(function);
    struct row *row = allocate((sizeof *row + length(name) + 1 + 63) & -64);
    if (!row)
        return NULL;
    const struct library *home = &libraries[function->home];
    bool is_there = function->home == function->library && !is_in_vdso(function->target);
    append((char *)(row + 1), name);
    row->key = key;
    row->code = is_there ? function->target - home->module->bias : 0;
    row->name = reference_to(row + 1);
    row->library = home->record;
    row->stack = stack ? stack->number : 0;
    row->is_wrapped = function->kind == COUNTED;
    if (plan->wants_bars && row->is_wrapped)
        row->bars = reference_to(allocate(BARS * sizeof(uint64_t)));
    /* A signal handler may add a row meanwhile. */
    row->previous = PEEK(thread->last_row);
    while (!EXCHANGE(thread->last_row, row->previous, reference_to(row)))
        continue;
    row->next_in_bucket = PEEK(*bucket);
    PUBLISH(*bucket, reference_to(row));
    return row;
}

static struct row *row_for(struct thread *thread, const struct function *function,
                           const struct site *site, struct entering *call)
{
    const struct stack *stack = NULL;
    uint64_t label = plan->callers == CALLERS_DIRECT && site ? site - sites : 0;
    if (plan->callers == CALLERS_STACKS) {
        stack = stack_at(&call->return_address, &call->frame_pointer, 0);
        label = stack ? stack->number : 0;
    }
    uint64_t key = label << 32 | (function - functions);
    _Atomic uint32_t *bucket = &thread->buckets[mix(0, key) % (label ? ROW_BUCKETS : FEW_BUCKETS)];
    for (uint32_t next = PEEK(*bucket); next;) {
        struct row *row = referent(next);
        if (row->key == key)
            return row;
        next = row->next_in_bucket;
    }
    if (label && !stack)
        stack = stack_at(&call->return_address, &call->frame_pointer, 0);
    return new_row(thread, function, bucket, key, stack);
}

static bool needs_clock(const struct row *row)
{
    bool is_short = row->timed_calls >= CALLS_TO_JUDGE_BY && row->raw_ns < row->timed_calls * SHORT_NS;
    return vdso_clock && !is_clock_forbidden && (!is_short || row->bars);
}

static void open_call(struct thread *thread, struct row *row, uintptr_t return_slot, bool is_timed,
                      uint64_t bytes_each)
{
    row->unfinished_calls++;
    uint64_t count = thread->open_count;
    if (count == MAX_OPEN_CALLS)
        return;
    uint64_t began_ns = is_timed ? now_ns() : 0;
    thread->open[count] =
        (struct open_call){return_slot, began_ns, thread->overhead_ns, bytes_each, reference_to(row)};
    thread->latest_slot = 0;
    atomic_thread_fence(memory_order_release); /* for a signal handler, and for the sampler */
    thread->open_count = count + 1;
}

static unsigned bar_of(uint64_t ns)
{
    unsigned shift = ns < 4 ? 0 : 61 - __builtin_clzll(ns);
    return 4 * shift + (ns >> shift);
}

static void add_time(struct thread *thread, struct row *row, const struct open_call *call)
{
    uint64_t raw_ns = now_ns() - call->began_ns;
    uint64_t overhead_ns = clock_ns + thread->overhead_ns - call->overhead_ns;
    row->timed_calls++;
    row->raw_ns += raw_ns;
    row->overhead_ns += overhead_ns;
    row->long_calls += raw_ns > 2 * overhead_ns + NOISE_NS;
    row->nested_calls += thread->latest_slot != 0;
    if (row->bars)
        ((uint64_t *)referent(row->bars))[bar_of(raw_ns > overhead_ns ? raw_ns - overhead_ns : 0)]++;
    thread->overhead_ns += 5 * clock_ns / 2; /* two readings, and the code around them */
}

/* Calls below this one have been left by longjmp or an exception, and stay unfinished. */
void end_call(uintptr_t return_slot, long result)
{
    struct thread *thread = this_thread;
    if (!threads_image || threads_image != PEEK(process.image))
        return;
    thread->quick_row = 0;
    for (uint64_t count; (count = thread->open_count);) {
        struct open_call call = thread->open[count - 1];
        if (call.return_slot > return_slot)
            break;
        atomic_signal_fence(memory_order_seq_cst);
        thread->open_count = count - 1;
        if (call.return_slot < return_slot)
            continue;
        struct row *row = referent(call.row);
        if (call.began_ns && !is_clock_forbidden)
            add_time(thread, row, &call);
        row->unfinished_calls--;
        row->bytes += result > 0 ? result * call.bytes_each : 0;
    }
    thread->latest_slot = return_slot;
}

static void make_way(struct thread *thread, uintptr_t return_slot)
{
    uint64_t count = thread->open_count;
    while (count && thread->open[count - 1].return_slot <= return_slot)
        count--;
    thread->open_count = count;
    /* A quick call that calls back, or that a signal interrupts, becomes an open one. */
    struct row *outer = (struct row *)thread->quick_row;
    thread->quick_row = 0;
    if (outer && thread->latest_slot > return_slot)
        open_call(thread, outer, thread->latest_slot, false, 0);
}

/* Returns false for a library's jump to one of its own functions. A jump to another library ends
 * the first call, so that no return stub ever returns to another. */
static bool follow_tail_call(struct entering *call, struct function *function)
{
    const struct site *outer = site_behind(call->return_address);
    if (!outer)
        return true;
    kind_of_site(0, function);
    if (outer->function < MAX_FUNCTIONS && functions[outer->function].home == function->home)
        return false;
    call->return_address = outer->returns_to;
    end_call((uintptr_t)&call->return_address, 0);
    return true;
}

/* Sets the call's target. Returns the stub that is to call it, or NULL to jump to it. */
const void *begin_call(struct entering *call, unsigned number)
{
    struct function *function = &functions[number];
    atomic_thread_fence(memory_order_acquire); /* See `resolve`. */
    call->target = function->target;
    if (function->is_resolver) {
        call->arguments[0] = (long)function;
        call->target = (uintptr_t)resolve;
        return NULL;
    }
    struct image *image = this_image();
    if (!image || !follow_tail_call(call, function))
        return NULL;
    const struct site *site = site_for(call->return_address, function);
    enum site_kind kind = site ? site->kind : kind_of_site(call->return_address, function);
    if (kind == INNER)
        return NULL;
    struct thread *thread = threads_image == image ? this_thread : enrol(image);
    struct row *row = thread ? row_for(thread, function, site, call) : NULL;
    if (!row) {
        ADD(plan->losses[UNCOUNTED_CALL], 1);
        return NULL;
    }
    if (kind == DOUBTFUL) {
        row->doubtful_calls++;
        return NULL;
    }

    unsigned position = function->volume % VOLUME_RESULT;
    bool needs_result = function->volume & VOLUME_RESULT;
    uint64_t bytes = position ? call->arguments[position - 1] : 1;
    row->calls++;
    row->bytes += needs_result ? 0 : bytes;
    if (!site) {
        row->unfinished_calls++;
        return NULL;
    }
    make_way(thread, (uintptr_t)&call->return_address);
    if (kind == UNWRAPPED)
        return NULL;
    bool is_timed = needs_clock(row);
    bool has_plain_volume = !function->volume || function->volume == QUICK_VOLUME;
    if (!is_timed && has_plain_volume && plan->callers != CALLERS_STACKS) {
        make_quick(site, function->target);
        thread->quick_rows[site - sites] = (uintptr_t)row;
        if (function->plain) {
            open_plain_way(function);
            thread->plain_rows[function->plain - 1] = (uintptr_t)row;
        }
    }
    open_call(thread, row, (uintptr_t)&call->return_address, is_timed, needs_result ? bytes : 0);
    return return_stub_of(site);
}
