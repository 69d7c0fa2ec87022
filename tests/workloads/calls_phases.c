/* Calls strlen on a short string very often, then on a long one. Prints how long those took. */
#include <stdio.h>
#include <string.h>
#include <time.h>

static char text[16 << 20];
static char *volatile start;
static volatile size_t sink;

static long now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

int main(void)
{
    memset(text, 'x', sizeof text - 1);
    start = text + sizeof text - 4;
    for (int i = 0; i < 80000; i++)
        sink = strlen(start);
    start = text;
    long began = now_ns();
    for (int i = 0; i < 6000; i++)
        sink = strlen(start);
    printf("%ld\n", now_ns() - began);
}
