/* A service that does as each line of its input says, and answers each with a number.
 *
 * One unit of work is one library call, one system call and one lost block, so that `calls`,
 * `syscalls` and `leaks` must all find the same figure. With -DPLUGIN, this is a library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void *volatile sink;

#ifdef PLUGIN
void plugin_work(long units)
{
    while (units--) {
        getpgrp();
        sink = malloc(40);
    }
    sink = NULL;
}
#else
static sem_t go, done;
static long share, workers;
static volatile long spins, is_spinning;
static char argument[4096];

__attribute__((noinline)) void work(long units)
{
    while (units--) {
        getppid();
        sink = malloc(24);
    }
    sink = NULL;
}

static void *worker(void *unused)
{
    for (;;) {
        while (sem_wait(&go)) {}
        work(share);
        sem_post(&done);
    }
    return unused;
}

static void *spinner(void *unused)
{
    while (is_spinning) {
        free(sink = strdup("hot"));
        spins++;
    }
    sem_post(&done);
    return unused;
}

/* A unit of work for about every 100 calls of a hot function. */
static void mix(long units)
{
    while (units--) {
        for (int i = 0; i < 100; i++)
            spins += strlen(argument);
        getppid();
    }
}

static void *replace(void *unused)
{
    execl(argument, argument, NULL);
    exit(127);
    return unused;
}

static void start(void *(*function)(void *))
{
    pthread_t thread;
    pthread_create(&thread, NULL, function, NULL);
}

static void answer(long number)
{
    char line[32];
    if (write(1, line, snprintf(line, sizeof line, "%ld\n", number)) < 0)
        exit(1);
}

static long sleeper(void)
{
    pid_t parent = getpid(), pid = fork();
    if (pid)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (!kill(parent, 0))
        sleep(1000);
    _exit(0);
}

static void churn(long children)
{
    while (children--) {
        pid_t pid = fork();
        if (!pid && *argument)
            replace(NULL);
        if (!pid)
            work(1), _exit(0);
        waitpid(pid, NULL, 0);
    }
}

static void *serve(void *announces)
{
    if (announces)
        answer(getpid());
    for (;;) {
        char line[sizeof argument] = "", verb[16] = "";
        long number = 0;
        if (read(0, line, sizeof line - 1) <= 0)
            exit(0);
        *argument = 0;
        sscanf(line, "%15s %ld %4000[^\n]", verb, &number, argument);
#define IS(word) !strcmp(verb, word)
        if (IS("work")) {
            work(number);
        } else if (IS("hire")) {
            start(worker);
            workers++;
        } else if (IS("share")) {
            share = number;
            for (int i = 0; i < workers; i++)
                sem_post(&go);
            for (int i = 0; i < workers; i++)
                while (sem_wait(&done)) {}
        } else if (IS("dlopen")) {
            ((void (*)(long))dlsym(dlopen(argument, RTLD_NOW), "plugin_work"))(number);
        } else if (IS("fork")) { /* the child takes over until it is told to exit */
            int status = 0, child = fork();
            number = child ? (waitpid(child, &status, 0), status) : getpid();
        } else if (IS("exit")) {
            exit(0);
        } else if (IS("exec")) {
            replace(NULL);
        } else if (IS("thread-exec")) {
            start(replace);
            pause();
        } else if (IS("retire")) {
            pthread_t heir;
            pthread_create(&heir, NULL, serve, &heir);
            pthread_exit(NULL);
        } else if (IS("sleeper")) {
            number = sleeper();
        } else if (IS("churn")) {
            churn(number);
        } else if (IS("mix")) {
            mix(number);
        } else if (IS("spin")) {
            is_spinning = 1;
            start(spinner);
        } else if (IS("spins")) {
            number = spins;
        } else if (IS("rest")) {
            is_spinning = 0;
            while (sem_wait(&done)) {}
        }
        answer(number);
    }
}

int main(int count, char **words)
{
    sem_init(&go, 0, 0);
    sem_init(&done, 0, 0);
    serve(words + count);
}
#endif
