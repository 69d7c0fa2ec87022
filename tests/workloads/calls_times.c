/* Calls of known lengths. Prints each one's name, and the nanoseconds that it saw them take, which
 * is a bound on what bpfsee may report, however busy the machine is. */
#define _GNU_SOURCE
#define __NO_INLINE__ 1
#include <dlfcn.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static char text[] = "some text";
static volatile long spun_ns, sink;

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int spin(const void *ns, const void *unused)
{
    long began = now(), ended;
    while ((ended = now()) < began + *(long *)ns)
        ;
    spun_ns += ended - began;
    return 0;
}

static int spin_among_probes(const void *ns, const void *unused)
{
    for (int round = 0; round < 100; round++)
        sink = strlen(text);
    return spin(ns, unused);
}

/* bpfsee holds the thread at dlsym, while it adds probes. */
static int look_up_and_spin(const void *ns, const void *unused)
{
    return !dlsym(RTLD_DEFAULT, "strverscmp") + spin(ns, unused);
}

#define MEASURE(name, rounds, ...)                                   \
    do {                                                             \
        long began = now();                                          \
        spun_ns = 0;                                                 \
        for (int round = 0; round < rounds; round++)                 \
            __asm__ volatile("" : : "g"(name(__VA_ARGS__)) : "memory"); \
        printf(#name " %ld %ld\n", spun_ns, now() - began);          \
    } while (0)

int main(void)
{
    long brief = 50000, longer = 1000000;
    size_t one = 1;
    void *root = NULL;
    MEASURE(lfind, 400, &brief, text, &one, 1, spin);
    MEASURE(lsearch, 40, &longer, text, &one, 1, spin_among_probes);
    MEASURE(usleep, 5, 3000);
    MEASURE(strchr, 20000, text, 'x');
    MEASURE(tsearch, 2, &longer, &root, look_up_and_spin);
}
