/* Calls the resolver of an IFUNC as glibc's loader does, with the CPU's features. */
#pragma once

#include <stdint.h>

#define HAS_SECOND_ARGUMENT (1ul << 62)

static inline void *resolve_with(uintptr_t resolver, uint64_t hwcap, uint64_t hwcap2)
{
    const uint64_t features[] = {3 * sizeof(uint64_t), hwcap, hwcap2};
    return ((void *(*)(uint64_t, const void *))resolver)(hwcap | HAS_SECOND_ARGUMENT, features);
}
