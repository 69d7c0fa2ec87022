/* Many threads, processes and stacks. Each case prints what it counted. */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noipa))
#define TEN(step) step step step step step step step step step step

static pthread_barrier_t together;
static long failures, first_failure, calls;

APART static void allocate(void)
{
    void *volatile block = malloc(8);
    long call = __sync_add_and_fetch(&calls, 1);
    if (!block && __sync_fetch_and_add(&failures, 1) == 0)
        first_failure = call;
    free(block);
}

static void *work(void *unused)
{
    pthread_barrier_wait(&together);
    for (int round = 0; round < 100; round++)
        allocate();
    return unused;
}

static void threads(int count)
{
    pthread_t ids[count];
    pthread_barrier_init(&together, NULL, count);
    for (int index = 0; index < count; index++)
        if (pthread_create(&ids[index], NULL, work, NULL))
            exit(1);
    for (int index = 0; index < count; index++)
        pthread_join(ids[index], NULL);
}

/* Ten callers at each level, whose frames all lie at the same addresses. */
#define LEVEL(name, next) APART static void name(void) { TEN(next();) }
LEVEL(stacks_10, allocate)
LEVEL(stacks_100, stacks_10)
LEVEL(stacks_1000, stacks_100)
LEVEL(stacks_10000, stacks_1000)
LEVEL(stacks_100000, stacks_10000)

APART static void recurse(int depth)
{
    allocate();
    if (depth > 1)
        recurse(depth - 1);
    __asm__ volatile("");
}

/* A daemon that waits for the end of stdin, and after it a crowd of short children. */
static void daemon_and_children(int count)
{
    char byte;
    if (fork() == 0)
        setsid(), _exit(read(0, &byte, 1));
    for (int index = 0; index < count; index++) {
        pid_t child = fork();
        if (child == 0)
            allocate(), _exit(0);
        calls += waitpid(child, NULL, 0) == child;
    }
}

static void *linger(void *unused) { return pause(), unused; }

int main(int argc, char **argv)
{
    int count = argc > 2 ? atoi(argv[2]) : 0;
    if (!strcmp(argv[1], "threads"))
        threads(count);
    if (!strcmp(argv[1], "stacks"))
        for (volatile int round = 0; round < 3; round++) /* not unrolled */
            count == 100 ? stacks_100() : stacks_100000();
    if (!strcmp(argv[1], "recursion"))
        recurse(count);
    if (!strcmp(argv[1], "children"))
        daemon_and_children(count);
    if (!strcmp(argv[1], "execs"))
        execv(argv[0], argv);
    if (!strcmp(argv[1], "headless"))
        pthread_create(&(pthread_t){0}, NULL, linger, NULL), pthread_exit(NULL);
    printf("calls %ld\nfailures %ld\nfirst %ld\n", calls, failures, first_failure);
    return failures || fflush(stdout);
}
