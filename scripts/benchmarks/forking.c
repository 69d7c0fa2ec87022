/* A server that forks a worker for each request. On SIGUSR1 it serves some, and prints the median. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REQUESTS 21
#define WORKER_MS 3

static double now_ms(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static void work(long steps)
{
    static volatile size_t sink;
    for (long step = 0; step < steps; step++) {
        char *volatile line = malloc(40 + step % 200);
        snprintf(line, 40, "request %ld", step);
        sink += strlen(line) + strtol(line + 8, NULL, 10);
        free(line);
    }
}

static int by_size(const void *one, const void *other)
{
    return *(const double *)one > *(const double *)other ? 1 : -1;
}

int main(int count, char **words)
{
    long steps = atol(words[count - 1]);
    sigset_t go;
    sigemptyset(&go);
    sigaddset(&go, SIGUSR1);
    sigprocmask(SIG_BLOCK, &go, NULL);
    setlinebuf(stdout);
    if (!steps) { /* It tells how many steps make a worker live as long as it should. */
        double began = now_ms();
        work(1000000);
        return printf("steps %.0f\n", 1e6 * WORKER_MS / (now_ms() - began)) < 0;
    }
    puts("ready");
    sigwaitinfo(&go, NULL);
    double times[REQUESTS];
    for (int request = 0; request < REQUESTS; request++) {
        usleep(50000);
        double began = now_ms();
        if (!fork())
            work(steps), _exit(0);
        wait(NULL);
        times[request] = now_ms() - began;
    }
    qsort(times, REQUESTS, sizeof *times, by_size);
    printf("median %f\n", times[REQUESTS / 2]);
}
