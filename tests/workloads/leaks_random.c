/* Threads allocate, reallocate and free each other's blocks at random, by every function.
 * Usage: leaks_random SEED STEPS. It prints what a tracer must count. */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 4, SLOTS = 64 };

static struct slot {
    pthread_mutex_t lock;
    void *block;
    size_t size;
} slots[SLOTS];
static _Atomic long allocations, bytes;
static volatile size_t huge = SIZE_MAX / 2, zero;
static long steps;

extern void *pvalloc(size_t) __attribute__((weak));

static void got(struct slot *slot, void *block, size_t size)
{
    slot->block = block;
    slot->size = size;
    allocations += block != NULL;
    bytes += block ? size : 0;
}

__attribute__((noinline)) static void fill(struct slot *slot, unsigned choice, size_t size)
{
    static const char text[] = "a text to duplicate";
    void *block = NULL;
    switch (choice % 14) {
    case 0: return got(slot, malloc(size), size);
    case 1: return got(slot, calloc(3, size), 3 * size);
    case 2: return got(slot, realloc(slot->block, size), size);
    case 3: return got(slot, reallocarray(slot->block, size, 5), 5 * size);
    case 4: return got(slot, posix_memalign(&block, 64, size) ? NULL : block, size);
    case 5: return got(slot, aligned_alloc(32, 32 * size), 32 * size);
    case 6: return got(slot, memalign(128, size), size);
    case 7: return got(slot, valloc(size), size);
    case 8: return got(slot, pvalloc && !getenv("NO_PVALLOC") ? pvalloc(size) : NULL, size);
    case 9: return got(slot, strdup(text), sizeof text);
    case 10: return got(slot, malloc(zero), 0);
    case 11: return got(slot, malloc(huge), 0);
    case 12: return got(slot, calloc(huge, 4), 0);
    default:
        block = slots; /* a failure leaves it as it is */
        if (!posix_memalign(&block, 3, size))
            abort();
    }
}

__attribute__((noinline)) static void change(struct slot *slot, unsigned choice, size_t size)
{
    switch (choice % 8) {
    case 0: return got(slot, realloc(slot->block, size + 1), size + 1);
    case 1: return got(slot, reallocarray(slot->block, 7, size + 1), 7 * (size + 1));
    case 2: return got(slot, realloc(slot->block, zero), 0);
    case 3:
        if (realloc(slot->block, huge))
            abort();
        return;
    case 4:
        if (reallocarray(slot->block, huge + 1, 2))
            abort();
        return;
    default:
        free(slot->block);
        slot->block = NULL;
    }
}

static void *work(void *argument)
{
    unsigned seed = (uintptr_t)argument;
    for (long step = 0; step < steps; step++) {
        struct slot *slot = &slots[rand_r(&seed) % SLOTS];
        size_t size = rand_r(&seed) % (step % 97 ? 80 : 300000);
        pthread_mutex_lock(&slot->lock);
        (slot->block ? change : fill)(slot, rand_r(&seed) >> 8, size);
        pthread_mutex_unlock(&slot->lock);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    steps = argc > 2 ? atol(argv[2]) : 0;
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, (void *)(atol(argv[1]) * THREADS + i));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    char line[2048];
    int length = sprintf(line, "%ld %ld", allocations, bytes);
    for (int i = 0; i < SLOTS; i++)
        if (slots[i].block)
            length += sprintf(line + length, " %zu", slots[i].size);
    return write(1, line, length) != length;
}
