/* An allocator whose functions call through the GOT within their first bytes, given -O2 -fno-plt. */
#include <stdlib.h>

#define KEEP_FRAME() __asm__ volatile("" ::: "memory")

__attribute__((noipa)) void *mi_malloc(size_t size)
{
    void *block = malloc(size);
    KEEP_FRAME();
    return block;
}

__attribute__((noipa)) void mi_free(void *block)
{
    free(block);
    KEEP_FRAME();
}

void *volatile kept;

int main(void)
{
    mi_free(mi_malloc(66));
    kept = mi_malloc(77);
    return kept == NULL;
}
