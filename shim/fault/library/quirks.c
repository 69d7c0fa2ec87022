/* Surprises that the standards allow, and that a correct program survives. */
#include "shim.h"

#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>

/* Counts the call, and returns its dice, or 0 if the quirk is off. */
uint64_t dice_for(enum function function)
{
    if (!watching(function))
        return 0;
    count(function, PASSED, 1);
    return roll(function, ++this_thread.calls[function], 0) ?: 1;
}

/* qsort: each run of equal elements gets Sattolo's shuffle, which moves every one of them. */
typedef int (*comparison)(const void *, const void *, void *);

static void reorder_ties(char *base, size_t count, size_t size, comparison compare, void *context)
{
    uint64_t dice = dice_for(F_QSORT);
    bool reordered = false;
    for (size_t first = 0, index = 1; index < count; index++) {
        char *element = base + index * size;
        if (compare(element - size, element, context)) {
            first = index;
            continue;
        }
        char *other = base + (first + mix(dice, index) % (index - first)) * size;
        for (size_t byte = 0; byte < size; byte++) {
            char kept = element[byte];
            element[byte] = other[byte];
            other[byte] = kept;
        }
        reordered = true;
    }
    if (reordered)
        surprised(F_QSORT);
}

#define QSORT(name, parameters, arguments, context)            \
    WRAP(void, name, LIST parameters)                          \
    {                                                          \
        if (!watching(F_QSORT))                                \
            return NEXT(name) arguments;                       \
        NEXT(name) arguments;                                  \
        reorder_ties(base, count, size, compare, context);     \
    }
#define ARRAY void *base, size_t count, size_t size, comparison compare
QSORT(qsort, (ARRAY), (base, count, size, compare), NULL)
QSORT(qsort_r, (ARRAY, void *context), (base, count, size, compare, context), context)

/* The clock jumps ahead because the thread really pauses, as if preempted, so deadlines that the
 * kernel keeps stay true. It stalls by ticking coarsely, and the wall clock also steps back.
 * Jumps thin out as the reads go on, or a program that reads the clock often would crawl. */
#define TICK_NS 40000 /* under the kernel's timer slack, so no sleep looks too short */

static uint64_t before_clock(enum function function)
{
    uint64_t dice = dice_for(function);
    if (dice && dice % (this_thread.calls[function] + 32) < 8) {
        struct timespec pause = {0, 500000l << (dice >> 32) % 8};
        KERNEL(nanosleep, &pause);
    }
    return dice;
}

static void disturb(enum function function, uint64_t dice, struct timespec *time, bool wall)
{
    time->tv_nsec += TICK_NS - 1 - (time->tv_nsec + TICK_NS - 1) % TICK_NS;
    time->tv_sec += time->tv_nsec / 1000000000;
    time->tv_nsec %= 1000000000;
    if (wall && mix(dice, 0) % (this_thread.calls[function] + 32) < 4)
        time->tv_sec -= 1 + (dice >> 63);
    surprised(function);
}

WRAP(int, clock_gettime, clockid_t clock, struct timespec *time)
{
    bool wall = clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE;
    bool steady = clock == CLOCK_MONOTONIC || clock == CLOCK_MONOTONIC_RAW ||
                  clock == CLOCK_MONOTONIC_COARSE || clock == CLOCK_BOOTTIME;
    uint64_t dice = !idle[F_CLOCK_GETTIME] && (wall || steady) ? before_clock(F_CLOCK_GETTIME) : 0;
    if (!dice)
        return NEXT(clock_gettime)(clock, time);
    int result = NEXT(clock_gettime)(clock, time);
    if (result == 0)
        disturb(F_CLOCK_GETTIME, dice, time, wall);
    return result;
}

WRAP(int, timespec_get, struct timespec *time, int base)
{
    uint64_t dice = !idle[F_CLOCK_GETTIME] && base == TIME_UTC ? before_clock(F_CLOCK_GETTIME) : 0;
    if (!dice)
        return NEXT(timespec_get)(time, base);
    int result = NEXT(timespec_get)(time, base);
    disturb(F_CLOCK_GETTIME, dice, time, true);
    return result;
}

WRAP(int, gettimeofday, struct timeval *time, void *zone)
{
    uint64_t dice = !idle[F_GETTIMEOFDAY] && time ? before_clock(F_GETTIMEOFDAY) : 0;
    if (!dice)
        return NEXT(gettimeofday)(time, zone);
    int result = NEXT(gettimeofday)(time, zone);
    struct timespec exact = {time->tv_sec, time->tv_usec * 1000};
    disturb(F_GETTIMEOFDAY, dice, &exact, true);
    *time = (struct timeval){exact.tv_sec, exact.tv_nsec / 1000};
    return result;
}

WRAP(time_t, time, time_t *out)
{
    uint64_t dice = idle[F_TIME] ? 0 : before_clock(F_TIME);
    if (!dice)
        return NEXT(time)(out);
    struct timespec exact = {NEXT(time)(NULL), 0};
    disturb(F_TIME, dice, &exact, true);
    return out ? *out = exact.tv_sec : exact.tv_sec;
}

/* Half of the numbers are real, so that a loop that rejects some of them ends. */
#define RANDOM(type, name, parameters, arguments, lowest, highest) \
    WRAP(type, name, LIST parameters)                              \
    {                                                              \
        uint64_t dice = idle[F_RAND] ? 0 : dice_for(F_RAND);       \
        if (!(dice & 2))                                           \
            return NEXT(name) arguments;                           \
        NEXT(name) arguments;                                      \
        surprised(F_RAND);                                         \
        return dice & 4 ? highest : lowest;                        \
    }
RANDOM(int, rand, (void), (), 0, RAND_MAX)
RANDOM(int, rand_r, (unsigned *seed), (seed), 0, RAND_MAX)
RANDOM(long, random, (void), (), 0, RAND_MAX)
RANDOM(long, lrand48, (void), (), 0, INT32_MAX)
RANDOM(long, mrand48, (void), (), INT32_MIN, INT32_MAX)
RANDOM(double, drand48, (void), (), 0, 1 - 0x1p-48)
RANDOM(long, nrand48, (unsigned short *seed), (seed), 0, INT32_MAX)
RANDOM(long, jrand48, (unsigned short *seed), (seed), INT32_MIN, INT32_MAX)
RANDOM(double, erand48, (unsigned short *seed), (seed), 0, 1 - 0x1p-48)

/* These store the number at `out`. */
#define RANDOM_R(type, name, parameters, arguments, lowest, highest) \
    WRAP(int, name, LIST parameters, type *out)                      \
    {                                                                \
        uint64_t dice = idle[F_RAND] ? 0 : dice_for(F_RAND);         \
        int result = NEXT(name)(LIST arguments, out);                \
        if (dice & 2 && result == 0) {                               \
            surprised(F_RAND);                                       \
            *out = dice & 4 ? highest : lowest;                      \
        }                                                            \
        return result;                                               \
    }
RANDOM_R(int32_t, random_r, (void *data), (data), 0, RAND_MAX)
RANDOM_R(long, lrand48_r, (void *data), (data), 0, INT32_MAX)
RANDOM_R(long, mrand48_r, (void *data), (data), INT32_MIN, INT32_MAX)
RANDOM_R(double, drand48_r, (void *data), (data), 0, 1 - 0x1p-48)
RANDOM_R(long, nrand48_r, (void *seed, void *data), (seed, data), 0, INT32_MAX)
RANDOM_R(long, jrand48_r, (void *seed, void *data), (seed, data), INT32_MIN, INT32_MAX)
RANDOM_R(double, erand48_r, (void *seed, void *data), (seed, data), 0, 1 - 0x1p-48)

/* Compilers copy a structure onto itself with memcpy, so equal addresses pass. */
static void check_overlap(void *caller, const char *to, const char *from, size_t size)
{
    if (this_thread.busy || !dice_for(F_MEMCPY) || to == from ||
        (size_t)(to > from ? to - from : from - to) >= size)
        return;
    surprised(F_MEMCPY);
    stop_for_debugger(record_stack(&(struct call){F_MEMCPY, caller, .fd = -1}, 0));
    static const char message[] = "bpfsee: memcpy was given areas that overlap\n";
    KERNEL(write, 2, message, sizeof message - 1);
    abort();
}

#define MEMCPY_BODY(name, ...)                     \
    {                                              \
        if (!likely(idle[F_MEMCPY]))               \
            check_overlap(CALLER, to, from, size); \
        return NEXT(name)(__VA_ARGS__);            \
    }
#define AREAS void *to, const void *from, size_t size
/* The older version of memcpy allows an overlap. */
WRAP_VERSION(void *, memcpy, GLIBC_OF_MEMCPY, AREAS) MEMCPY_BODY(memcpy, to, from, size)
WRAP(void *, __memcpy_chk, AREAS, size_t room) MEMCPY_BODY(__memcpy_chk, to, from, size, room)
