/* extremes SCENE N: too much of one thing. Every scene loses blocks of 24 bytes. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noipa))
#define ROUNDS 20

static void *volatile sink;
static pthread_barrier_t all_started;

/* One lost block, one call of atoi and one getppid system call. */
static APART void act(void)
{
    int (*volatile parse)(const char *) = atoi;
    parse("7");
    syscall(SYS_getppid);
    sink = calloc(1, 24);
    sink = NULL;
}

static void *work(void *unused)
{
    pthread_barrier_wait(&all_started);
    for (int round = 0; round < ROUNDS; round++)
        act();
    return unused;
}

static void threads(long count)
{
    pthread_t ids[count];
    pthread_barrier_init(&all_started, NULL, count);
    for (long i = 0; i < count; i++)
        if (pthread_create(&ids[i], NULL, work, NULL))
            abort();
    for (long i = 0; i < count; i++)
        pthread_join(ids[i], NULL);
}

/* Every other one runs this program again. */
static void processes(long count, char *self)
{
    for (long i = 0; i < count; i++) {
        int status;
        if (!fork()) {
            if (i % 2)
                execl(self, self, "deep", "0", NULL);
            act();
            exit(0);
        }
        if (wait(&status) < 0 || status)
            abort();
    }
}

/* A list that stays reachable, and one lost block. */
static void blocks(long count)
{
    static void **volatile head;
    for (long i = 0; i < count; i++) {
        void **node = malloc(24);
        *node = head;
        head = node;
    }
    act();
}

static APART void branch(long path, int levels)
{
    if (!levels) {
        act();
    } else if (path & 1) {
        branch(path >> 1, levels - 1);
        asm volatile("# odd");
    } else {
        branch(path >> 1, levels - 1);
        asm volatile("# even");
    }
    asm volatile("");
}

static APART void descend(long depth)
{
    if (depth)
        descend(depth - 1);
    else
        act();
    asm volatile("");
}

static APART void wipe_stack(void)
{
    char below[1 << 14];
    explicit_bzero(below, sizeof below);
}

int main(int argc, char **argv)
{
    for (int i = 1; i + 1 < argc; i += 2) {
        long count = strtol(argv[i + 1], NULL, 10);
        if (!strcmp(argv[i], "threads"))
            threads(count);
        if (!strcmp(argv[i], "processes"))
            processes(count, argv[0]);
        if (!strcmp(argv[i], "blocks"))
            blocks(count);
        if (!strcmp(argv[i], "deep"))
            descend(count);
        for (long path = 0; !strcmp(argv[i], "stacks") && path < count; path++)
            branch(path, 20);
    }
    wipe_stack();
    return 0;
}
