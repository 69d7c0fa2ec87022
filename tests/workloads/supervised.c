/* Does what ptrace could disturb, and prints what it saw. The argument names the case. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile int is_done;

static void *call_until_done(void *unused)
{
    while (!is_done)
        syscall(SYS_getppid);
    return NULL;
}

static void *finish(void *unused)
{
    for (int done = 0; done < 200; done++)
        syscall(SYS_getuid);
    is_done = 1;
    return NULL;
}

/* It ends only if the thread in the middle gets its turns. */
static void crowd(void)
{
    pthread_t threads[9];
    for (int at = 0; at < 9; at++)
        pthread_create(&threads[at], NULL, at == 4 ? finish : call_until_done, NULL);
    for (int at = 0; at < 9; at++)
        pthread_join(threads[at], NULL);
}

/* Prints how often 10,000 calls made it wait. */
static void count_stops(void)
{
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    for (int done = 0; done < 10000; done++)
        syscall(SYS_getppid);
    getrusage(RUSAGE_SELF, &after);
    printf("%ld\n", after.ru_nvcsw - before.ru_nvcsw);
}

static void *echo_line(void *line) { return (void *)write(1, line, strlen(line)); }

/* Prints its PID, and then each line of its input, from a new thread of a new process. */
static void echo(void)
{
    char line[64];
    pthread_t thread;
    dprintf(1, "%d\n", getpid());
    while (fgets(line, sizeof line, stdin))
        if (!fork())
            pthread_create(&thread, NULL, echo_line, line), pthread_join(thread, NULL), _exit(0);
        else
            wait(NULL);
}

static void show_user(void) { printf("%d\n", geteuid()); }

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    {"crowd", crowd}, {"stops", count_stops}, {"echo", echo}, {"user", show_user},
};

int main(int count, char **words)
{
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++)
        if (count > 1 && !strcmp(words[1], cases[at].name))
            return cases[at].run(), 0;
    return 2;
}
