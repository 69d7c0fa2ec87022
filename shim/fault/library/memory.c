/* The allocators: they can fail, hand out junk, or move a block. */
#include "shim.h"

#include <string.h>

#define MAX_JUNK (64 << 20) /* filling a huge, sparsely used block would exhaust memory */

/* These two aren't wrapped, but must be the next allocator's. */
static struct symbol symbol_free = {.name = "free"};
static struct symbol symbol_usable = {.name = "malloc_usable_size"};

static size_t usable_size(void *block)
{
    return block ? ((size_t (*)(void *))ADDRESS(symbol_usable))(block) : 0;
}

/* Never 0, and never part of a valid pointer. */
static void fill_with_junk(enum function function, char *block, size_t from)
{
    size_t size = usable_size(block) - from;
    if (size > MAX_JUNK)
        ADD(state->totals.partly_junked, 1);
    int byte = 0x81 + roll(function, this_thread.calls[function], JUNK_MEMORY) % 0x7e;
    memset(block + from, byte, size < MAX_JUNK ? size : MAX_JUNK);
}

static void *fresh(enum function function, void *block)
{
    if (block && shim.quirks & JUNK_MEMORY && function != F_CALLOC) {
        fill_with_junk(function, block, 0);
        surprised(function);
    }
    return block;
}

#define ALLOCATOR(id, name, parameters, arguments)                                     \
    WRAP(void *, name, LIST parameters)                                                \
    {                                                                                  \
        if (!watching(id))                                                             \
            return NEXT(name) arguments;                                               \
        int error = plain_error(id, CALLER);                                           \
        return error ? fail_with(error), NULL : fresh(id, NEXT(name) arguments);       \
    }
ALLOCATOR(F_MALLOC, malloc, (size_t size), (size))
ALLOCATOR(F_CALLOC, calloc, (size_t count, size_t size), (count, size))
ALLOCATOR(F_ALIGNED_ALLOC, aligned_alloc, (size_t alignment, size_t size), (alignment, size))
ALLOCATOR(F_MEMALIGN, memalign, (size_t alignment, size_t size), (alignment, size))
ALLOCATOR(F_VALLOC, valloc, (size_t size), (size))
ALLOCATOR(F_VALLOC, pvalloc, (size_t size), (size))

WRAP(int, posix_memalign, void **block, size_t alignment, size_t size)
{
    if (!watching(F_POSIX_MEMALIGN))
        return NEXT(posix_memalign)(block, alignment, size);
    int error = plain_error(F_POSIX_MEMALIGN, CALLER);
    if (!error && !(error = NEXT(posix_memalign)(block, alignment, size)))
        fresh(F_POSIX_MEMALIGN, *block);
    return error;
}

/* The old block is overwritten, so that a stale pointer into it shows. */
static void *move(void *old, size_t size)
{
    void *block = NEXT(malloc)(size);
    if (block) {
        size_t kept = usable_size(old);
        memmove(block, old, kept < size ? kept : size);
        fill_with_junk(F_REALLOC, old, 0);
        ((void (*)(void *))ADDRESS(symbol_free))(old);
    }
    return block;
}

/* libc's reallocarray, strdup and the like, and C++'s new, come through these wrappers. */
WRAP(void *, realloc, void *old, size_t size)
{
    if (!watching(F_REALLOC) || (old && !size)) /* that frees, and can't fail */
        return NEXT(realloc)(old, size);
    int error = plain_error(F_REALLOC, CALLER);
    if (error)
        return fail_with(error), NULL;
    bool moves = old && shim.quirks & MOVING_REALLOC, junks = shim.quirks & JUNK_MEMORY;
    size_t kept = junks ? usable_size(old) : 0;
    void *block = moves ? move(old, size) : NEXT(realloc)(old, size);
    if (moves && kept > size)
        kept = size;
    if ((junks = junks && usable_size(block) > kept))
        fill_with_junk(F_REALLOC, block, kept);
    if (block && (moves || junks))
        surprised(F_REALLOC);
    return block;
}
