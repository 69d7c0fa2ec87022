/* Reads words of a user stack. */

#define WINDOW_BYTES 1024

/* A copy of a part of the stack. */
struct stack_window {
    u64 start;
    u64 bytes;
    u64 words[WINDOW_BYTES / 8];
};

/* `task` is NULL for the current thread. Reading another takes a sleepable program. */
static __always_inline long read_stack(void *to, u32 bytes, u64 address, void *task)
{
    return task ? bpf_copy_from_user_task(to, bytes, (void *)address, task, 0)
                : bpf_probe_read_user(to, bytes, (void *)address);
}

static __always_inline u64 lone_word(u64 address, void *task)
{
    u64 word = 0;
    read_stack(&word, sizeof word, address, task);
    return word;
}

/* A read costs as much as three frames do otherwise, so it fetches the words above too. */
static __always_inline u64 stack_word(struct stack_window *w, u64 address, void *task)
{
    u64 at = address - w->start;
    if (at >= w->bytes || at % 8) {
        u64 bytes = PAGE_SIZE - address % PAGE_SIZE; /* the next page may not be there */
        if (bytes > WINDOW_BYTES)
            bytes = WINDOW_BYTES;
        if (bytes % 8 || read_stack(w->words, bytes, address, task)) {
            w->bytes = 0;
            return 0;
        }
        w->start = address;
        w->bytes = bytes;
        at = 0;
    }
    return w->words[at / 8 % (WINDOW_BYTES / 8)];
}
