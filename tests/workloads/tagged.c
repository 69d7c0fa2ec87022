/* Keeps one block only by a pointer with a tag in its top byte, and loses another. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static char *volatile tagged, *volatile lost;

__attribute__((noinline)) static void allocate(void)
{
    tagged = (char *)((uintptr_t)malloc(4001) | (uintptr_t)0x5a << 56);
    tagged[0] = 1;
    lost = malloc(1001);
    lost = malloc(1);
}

__attribute__((noinline)) static void scrub(void)
{
    char stale[4096];
    __asm__ volatile("" : : "r"(memset(stale, 0, sizeof stale)) : "memory");
}

int main(void)
{
    allocate();
    scrub();
}
