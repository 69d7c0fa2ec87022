/* A workload makes each library call through CALL, which prints the function's name. The lines
 * are then the counts that bpfsee must find. Nothing here calls libc. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define __NO_INLINE__ 1 /* keeps glibc's headers from answering calls themselves */
#define __NO_CTYPE 1
#include <sys/syscall.h>

#include "machine.h"

#define SAY(text) kernel(SYS_write, 1, (long)text "\n", sizeof text)
/* The barriers keep the compiler from merging or dropping calls of pure functions. */
#define CALL(name, ...)                                \
    ({                                                 \
        SAY(#name);                                    \
        __typeof__((name)(__VA_ARGS__)) result_ = (name)(__VA_ARGS__); \
        __asm__ volatile("" : : "m"(result_) : "memory"); \
        result_;                                       \
    })
#define DO(name, ...) (SAY(#name), (name)(__VA_ARGS__))
#define TIMES(count) for (int round_ = 0; round_ < (count); round_++)
#define CHECK(condition) \
    ((condition) ? 0 : (kernel(SYS_write, 2, (long)#condition, sizeof #condition - 1), \
                        kernel(SYS_exit_group, 99, 0, 0)))
#define OPAQUE(value)                     \
    ({                                    \
        __typeof__((value) + 0) value_ = (value); \
        __asm__ volatile("" : "+m"(value_)); \
        value_;                           \
    })
