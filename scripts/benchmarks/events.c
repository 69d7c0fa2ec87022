/* Repeats one kind of event, and prints the median cost of one, in nanoseconds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define BATCHES 15

static char *volatile text = "a short string";
static void *volatile block;
static volatile size_t sink;
static int null_fd, file_fd;

static void call_strlen(void) { sink = strlen(text); }
static void make_syscall(void) { syscall(SYS_getppid); }
static void call_write(void) { sink = write(null_fd, text, 1); }
static void read_byte(void) { sink = pread(file_fd, &(char){0}, 1, 0); }

static void allocate_and_free(void)
{
    block = malloc(48);
    free(block);
}

static void start_process(void)
{
    pid_t pid = fork();
    if (!pid)
        _exit(execl("/bin/true", "true", NULL));
    waitpid(pid, NULL, 0);
}

static const struct {
    const char *name;
    void (*run)(void);
} events[] = {
    {"strlen", call_strlen}, {"syscall", make_syscall},  {"write", call_write},
    {"malloc", allocate_and_free}, {"process", start_process}, {"read", read_byte},
};

static double now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static int by_value(const void *a, const void *b)
{
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* Batches of about 30 ms, however slow a tool makes the event. */
static double measure(void (*run)(void))
{
    double costs[BATCHES];
    long count = 4;
    for (int batch = -3; batch < BATCHES; batch++) {
        double began = now_ns();
        for (long i = 0; i < count; i++)
            run();
        double cost = (now_ns() - began) / count;
        if (batch >= 0)
            costs[batch] = cost;
        else
            count = 30e6 / cost + 4;
    }
    qsort(costs, BATCHES, sizeof *costs, by_value);
    return costs[BATCHES / 2];
}

/* Gives the events a stack as deep as a real program's. */
static __attribute__((noinline)) double descend(int depth, void (*run)(void))
{
    double cost = depth ? descend(depth - 1, run) : measure(run);
    sink = depth;
    return cost;
}

int main(int count, char **words)
{
    null_fd = open("/dev/null", O_WRONLY);
    file_fd = open("/proc/self/exe", O_RDONLY);
    for (size_t i = 0; count == 2 && i < sizeof events / sizeof *events; i++)
        if (!strcmp(words[1], events[i].name))
            return printf("cost %.2f\n", descend(8, events[i].run)) < 0;

    /* With no event named: where this CPU's strlen is, for peers that can't find it. */
    Dl_info library;
    char *implementation = dlsym(RTLD_DEFAULT, "strlen");
    dladdr(implementation, &library);
    printf("%s %#tx\n", library.dli_fname, implementation - (char *)library.dli_fbase);
}
