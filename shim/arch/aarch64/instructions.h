/* What the libraries share of AArch64's instructions. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define SYSCALL_INSTRUCTION 0xd4000001 /* svc #0 */
#define BRANCH 0x14000000              /* b */
#define LINKS 0x80000000               /* This bit makes it bl. */
#define DISTANCE_BITS 0x03ffffff
#define BRANCH_REACH (1l << 27)

static inline bool is_branch(uint32_t instruction)
{
    return (instruction & ~LINKS & ~DISTANCE_BITS) == BRANCH;
}

/* Returns the signed field of `width` bits that starts at bit `low`. */
static inline long signed_field(uint32_t instruction, int low, int width)
{
    return (int32_t)(instruction << (32 - low - width)) >> (32 - width);
}

static inline bool can_branch(const void *from, const void *to)
{
    return (uintptr_t)to - (uintptr_t)from + BRANCH_REACH < 2 * BRANCH_REACH;
}

static inline uint32_t branch_distance(const void *from, const void *to)
{
    return ((uintptr_t)to - (uintptr_t)from) >> 2 & DISTANCE_BITS;
}

/* A saved return address may be signed. A CPU that signs nothing takes xpaclri for a nop. */
static inline uintptr_t plain_address(uintptr_t saved)
{
    register uintptr_t x30 __asm__("x30") = saved;
    __asm__("hint #7" : "+r"(x30));
    return x30;
}
