/* `allocations pairs THREADS` prints the CPU time of a malloc and free, in nanoseconds.
 * `allocations hold COUNT SIZE` keeps blocks, and prints the shared memory that it has then. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define PAIRS 500000
#define BATCHES 5
#define MAX_THREADS 16

static pthread_barrier_t start;
static void *held;

static double cpu_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

/* The stack is 14 frames deep at the bottom. */
static __attribute__((noinline)) void descend(int depth)
{
    if (depth)
        descend(depth - 1);
    for (int pair = 0; !depth && pair < PAIRS; pair++) {
        void *volatile block = malloc(48);
        free(block);
    }
    __asm__ volatile("" ::: "memory");
}

static void *measure(void *cost)
{
    pthread_barrier_wait(&start);
    double began = cpu_ns();
    for (int batch = 0; batch < BATCHES; batch++)
        descend(10);
    *(double *)cost = (cpu_ns() - began) / PAIRS / BATCHES;
    return NULL;
}

static void pairs(int count)
{
    pthread_t threads[MAX_THREADS];
    double costs[MAX_THREADS], total = 0;
    pthread_barrier_init(&start, NULL, count);
    for (int index = 1; index < count; index++)
        pthread_create(&threads[index], NULL, measure, &costs[index]);
    measure(&costs[0]);
    for (int index = 0; index < count; index++) {
        if (index)
            pthread_join(threads[index], NULL);
        total += costs[index];
    }
    printf("cost %.2f\n", total / count);
}

static void hold(long count, size_t size)
{
    for (long index = 0; index < count; index++) {
        void **block = malloc(size);
        *block = held;
        held = block;
    }
    char line[256];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (!strncmp(line, "RssShmem:", 9))
            printf("cost %.2f\n", atol(line + 9) * 1024.0 / count);
}

int main(int count, char **words)
{
    if (count == 3 && !strcmp(words[1], "pairs") && atoi(words[2]) <= MAX_THREADS)
        pairs(atoi(words[2]));
    else if (count == 4 && !strcmp(words[1], "hold"))
        hold(atol(words[2]), atol(words[3]));
    else
        return 2;
}
