/* Names the site of a call. Unwinding takes microseconds, so a stack that was seen before is known
 * by finding the same return addresses in the same places. That is inline: it is all that a
 * hunt's trial adds to most calls. */
#pragma once

#define MEMO_BITS 13
#define WAYS 4

extern struct memo {
    uint32_t version; /* odd while it is being written */
    uint32_t depth;
    uint64_t key, site;
    struct {
        uintptr_t *slot, address;
    } frames[SITE_DEPTH];
} *memos;

uint64_t learn_site(void *caller, unsigned kind, uint64_t key);

static inline uint64_t extend(uint64_t key, uint64_t word)
{
    return ((key >> 32 | key << 32) ^ word) * 0x9e3779b97f4a7c15;
}

static inline struct memo *ways_for(uint64_t key) { return &memos[key >> (64 - MEMO_BITS)]; }

/* Returns whether what has been read from the memo since `version` may be torn. */
static inline bool has_changed(const volatile struct memo *memo, uint32_t version)
{
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return memo->version != version;
}

/* The memos form a tree. The first key stands for the caller and the depth of the stack. Where a
 * stack parts from its memo, the address that stands there extends the key to the next one. */
__attribute__((always_inline))
static inline uint64_t site_of(enum function function, void *caller, unsigned traits)
{
    uint64_t kind = function << 8 | traits;
    uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
    uint64_t key = extend(extend(0, frame), (uintptr_t)caller | kind << 48);
    for (unsigned index = 1; likely(memos);) {
        const volatile struct memo *memo = ways_for(key), *last = memo + WAYS - 1;
        while (!likely(memo->key == key) && memo < last)
            memo++;
        uint32_t version = __atomic_load_n(&memo->version, __ATOMIC_ACQUIRE), depth = memo->depth;
        uint64_t site = memo->site;
        if (version & 1 || memo->key != key || has_changed(memo, version))
            break;
        for (;; index++) {
            if (index >= depth)
                return site;
            uintptr_t *slot = memo->frames[index].slot, address = memo->frames[index].address;
            if (has_changed(memo, version)) /* the slot may be on a stack that is gone */
                return learn_site(caller, kind, key);
            if (*slot != address) {
                key = extend(key, *slot + index);
                break;
            }
        }
    }
    return learn_site(caller, kind, key);
}
