/* Matches each allocation with its free, and remembers the stack that made it. */

#include "stacks.h"

#define ENOENT 2

/* The outermost allocator call that a thread is in. */
struct request {
    u64 return_slot; /* 0 for none */
    u64 returns_to;
    u64 size;
    u64 old;        /* the block that is being reallocated */
    u64 result_at;  /* where posix_memalign puts its block */
    u64 stack;
    u32 function;
    u32 old_is_known;
};

struct block {
    u64 size;
    u64 stack;
    u32 function;
    u32 was_in_use; /* the program freed it after the scan, so it can't have been lost */
};

struct thread_state {
    struct request request;
    struct block old_block;
    struct walk walk;
};

struct site_role {
    u32 kind;
    u32 function;
    /* Arguments, counted from 1; 0 where a function has no such thing. */
    u8 size, count, old, result_at;
    u32 unused;
};

struct thread;
static __always_inline void forget_request(struct thread *t);
static __always_inline void note_killed_thread(struct thread *t);
#define ON_EXEC forget_request
#define ON_THREAD_EXIT note_killed_thread

#include "sites.h"
#include "leaks_roots.h"

struct block_key {
    u64 image;
    u64 address;
};

struct origin_key {
    u32 image;
    u32 function;
    u64 stack;
};

struct origin {
    u64 allocations;
    u64 bytes;
    u64 freed_blocks; /* only with LIVE_COUNTS */
    u64 freed_bytes;
};

struct account {
    u64 frees;
    u64 live_blocks;
    u64 live_bytes;
    u64 peak_bytes;
    u64 rowless_allocations; /* so that totals are exact, though `origins` is full */
    u64 rowless_bytes;
    u64 reallocating; /* threads whose block is, for the moment, not in the table */
    u64 is_closed; /* its blocks stay as they were when it was scanned */
};

BPF_F_TABLE("hash", struct block_key, struct block, blocks, MAX_BLOCKS, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", struct origin_key, struct origin, origins, MAX_ROWS, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", u32, struct account, accounts, MAX_PROCESSES, BPF_F_NO_PREALLOC);

static __always_inline void forget_request(struct thread *t)
{
    t->state.request.return_slot = 0;
}

static __always_inline struct account *account_of(u32 image)
{
    struct account empty = {};
    struct account *account = accounts.lookup_or_try_init(&image, &empty);
    if (!account)
        lose(LOSS_PROCESS);
    return account && !account->is_closed ? account : NULL;
}

static __always_inline void count_free(struct account *account, u32 image, struct block *block)
{
    add(account->frees, 1);
    add(account->live_blocks, -1);
    add(account->live_bytes, -block->size);
    struct origin_key key = {image, block->function, block->stack};
    struct origin *origin = LIVE_COUNTS ? origins.lookup(&key) : NULL;
    if (origin) {
        add(origin->freed_blocks, 1);
        add(origin->freed_bytes, block->size);
    }
}

/* Before the allocator runs: afterwards, another thread may already have the address. */
static __always_inline bool take_block(u32 image, u64 address, struct block *taken)
{
    struct block_key key = {image, address};
    struct block *block = blocks.lookup(&key);
    if (!block)
        return false;
    *taken = *block;
    int error = blocks.delete(&key);
    if (error && error != -ENOENT) /* a bucket's lock can time out */
        lose(LOSS_BLOCK);
    return !error;
}

/* Gives the account, if the block was in it and has been taken. */
static __always_inline struct account *give_up_block(u32 image, u64 address, struct block *taken)
{
    struct account *account = address ? accounts.lookup(&image) : NULL;
    if (account && !account->is_closed)
        return take_block(image, address, taken) ? account : NULL;
    struct block_key key = {image, address};
    struct block *block = account ? blocks.lookup(&key) : NULL;
    if (block)
        block->was_in_use = true;
    return NULL;
}

static __always_inline bool put_block(struct account *account, u32 image, u64 address,
                                      struct block *block)
{
    struct block_key key = {image, address};
    if (!blocks.insert(&key, block))
        return true;
    struct block stale; /* it was freed by some way that has no probe */
    if (take_block(image, address, &stale)) {
        count_free(account, image, &stale);
        if (!blocks.insert(&key, block))
            return true;
    }
    lose(LOSS_BLOCK);
    return false;
}

static __always_inline void count_allocation(struct account *account, u32 image, u64 address,
                                             struct request *request)
{
    struct origin_key key = {image, request->function, request->stack};
    struct origin empty = {};
    struct origin *origin = origins.lookup_or_try_init(&key, &empty);
    if (origin) {
        add(origin->allocations, 1);
        add(origin->bytes, request->size);
    } else {
        lose(LOSS_ROW);
        add(account->rowless_allocations, 1);
        add(account->rowless_bytes, request->size);
    }
    struct block block = {request->size, request->stack, request->function};
    if (!put_block(account, image, address, &block))
        return;
    add(account->live_blocks, 1);
    u64 live_bytes = add_and_get(&account->live_bytes, block.size);
    for (int attempt = 0; attempt < 8; attempt++) {
        u64 peak = account->peak_bytes;
        if (live_bytes <= peak ||
            __sync_val_compare_and_swap(&account->peak_bytes, peak, live_bytes) == peak)
            break;
    }
}

/* The open request may be one that an exception or a longjmp has left. */
static __always_inline bool is_nested(struct request *open, u64 return_slot, u32 function)
{
    if (return_slot > open->return_slot)
        return false;
    bool is_repeat = return_slot == open->return_slot && function == open->function;
    return !is_repeat && user_word(open->return_slot) == open->returns_to;
}

static __always_inline void begin_request(struct pt_regs *ctx, struct thread *t,
                                          struct site_role *role, u64 return_slot)
{
    struct request *request = &t->state.request;
    if (is_nested(request, return_slot, role->function))
        return;
    *request = (struct request){
        .return_slot = return_slot,
        .returns_to = user_word(return_slot),
        .size = argument(ctx, role->size),
        .old = role->old ? argument(ctx, role->old) : 0,
        .result_at = role->result_at ? argument(ctx, role->result_at) : 0,
        .function = role->function,
    };
    if (role->count) {
        u64 count = argument(ctx, role->count);
        bool is_zero = !count || !request->size;
        request->size = is_zero ? 0 : (request->size * count ?: -1); /* an overflow is no free */
    }
    struct account *account = give_up_block(t->process.image, request->old, &t->state.old_block);
    if (account) {
        request->old_is_known = true;
        add(account->reallocating, 1);
    }

    struct image *image = image_of(t);
    struct walk *walk = &t->state.walk;
    take_callers(&walk->registers, ctx, return_slot, request->returns_to);
    request->stack = record_stack(walk, image ? image->layout : 0);
}

static __always_inline void end_request(struct thread *t, u64 result)
{
    struct request *request = &t->state.request;
    u32 image = t->process.image;
    request->return_slot = 0;
    struct account *account = account_of(image);
    if (!account)
        return;
    u64 address = result;
    if (request->result_at)
        address = (u32)result ? 0 : user_word(request->result_at);
    if (request->old_is_known) {
        add(account->reallocating, -1);
        /* NULL means failure, and the old block lives on, unless the size was 0. */
        bool is_kept = !address && request->size;
        if (!is_kept || !put_block(account, image, request->old, &t->state.old_block))
            count_free(account, image, &t->state.old_block);
    }
    if (address)
        count_allocation(account, image, address, request);
}

static __always_inline void hit(struct pt_regs *ctx, struct thread *t, struct site *site)
{
    u32 image = t->process.image;
    u64 return_slot = ctx->REG_SP + site->return_slot;
    if (site->role.kind == SITE_ALLOCATE || site->role.kind == SITE_RETURN) {
        if (site->role.kind == SITE_ALLOCATE)
            begin_request(ctx, t, &site->role, return_slot);
        if (return_slot == t->state.request.return_slot && is_on_path(site, ctx))
            end_request(t, result_in(ctx, site->result));
    } else if (site->role.kind == SITE_FREE) {
        if (return_slot > t->state.request.return_slot)
            forget_request(t); /* an exception left it, and is now being freed itself */
        struct block block;
        struct account *account = give_up_block(image, ctx->REG_ARG1, &block);
        if (account)
            count_free(account, image, &block);
    } else {
        note_exiting_thread(image, t->tid, ctx);
    }
}
