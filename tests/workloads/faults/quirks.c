/* Prints what a program that assumes too much would trip over. Build with -fno-builtin. */
#define _GNU_SOURCE
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int by_tens(const void *a, const void *b) { return *(int *)a / 10 - *(int *)b / 10; }

static long now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int count_zeros(const char *block, int size)
{
    int zeros = 0;
    while (size--)
        zeros += !block[size];
    return zeros;
}

static void memory(void)
{
    char *block = malloc(200000);
    printf("fresh-zeros %d\n", count_zeros(block, 200000));
    printf("calloc-zeros %d\n", count_zeros(calloc(100, 1), 100));
    strcpy(block, "kept");
    block = realloc(block, 400000);
    printf("grown-zeros %d\n", count_zeros(block + 200000, 200000));
    unsigned long before = (unsigned long)block;
    block = realloc(block, 399999);
    printf("moved %d\nkept %d\n", (unsigned long)block != before, !strcmp(block, "kept"));
}

static void clocks(void)
{
    long last = now(CLOCK_MONOTONIC), wall = now(CLOCK_REALTIME), longest = 0;
    int stalls = 0, backwards = 0, wall_backwards = 0, short_sleeps = 0;
    for (int round = 0; round < 300; round++) {
        long next = now(CLOCK_MONOTONIC), next_wall = now(CLOCK_REALTIME);
        stalls += next == last, backwards += next < last, wall_backwards += next_wall < wall;
        longest = next - last > longest ? next - last : longest;
        last = next, wall = next_wall;
    }
    for (int round = 0; round < 20; round++) {
        last = now(CLOCK_MONOTONIC);
        nanosleep(&(struct timespec){0, 100000}, NULL);
        short_sleeps += now(CLOCK_MONOTONIC) - last < 100000;
    }
    printf("stalls %d\nbackwards %d\nwall-backwards %d\nlongest-ms %ld\nshort-sleeps %d\n", stalls,
           backwards, wall_backwards, longest / 1000000, short_sleeps);
}

static void numbers(void)
{
    int values[] = {21, 11, 12, 22, 13, 30}, lowest = 0, highest = 0;
    qsort(values, 6, sizeof *values, by_tens);
    printf("sorted ");
    for (int index = 0; index < 6; index++)
        printf("%d", values[index]);
    for (int round = 0; round < 100; round++) {
        int value = rand();
        lowest += value == 0, highest += value == RAND_MAX;
    }
    printf("\nrand-lowest %d\nrand-highest %d\n", lowest, highest);
    double power = pow(10, 2);
    printf("pow-ulps %d\n", (power == nextafter(100, 0)) + (power == nextafter(100, 200)));
    printf("exact %d\n", sin(2) == sin(2) && cos(0) == 1 && log(1) == 0 && sqrt(4) == 2);
    printf("fixed %d\n", hypot(3, 0) == 3 && acos(-1) == M_PI && atan(INFINITY) == M_PI / 2);
    double sine, cosine;
    sincos(0.7, &sine, &cosine);
    printf("sincos-bent %d\n", sine != 0x1.49d6e694619b8p-1 && sine == sin(0.7));
    int extremes = 0, coarse = 0;
    for (unsigned short seed[3] = {1, 2, 3}, round = 0; round < 40; round++) {
        struct timespec time;
        timespec_get(&time, TIME_UTC);
        extremes += erand48(seed) == 0, coarse += time.tv_nsec % 40000 == 0;
    }
    printf("erand48-lowest %d\ntimespec-coarse %d\n", extremes, coarse);
}

int main(int argc, char **argv)
{
    char text[] = "overlapping";
    memcpy(text, text, 4);
    memcpy(text, text + 4, 4);
    if (argc > 1)
        memcpy(text + 1, text, 8); /* OVERLAP */
    memory();
    clocks();
    numbers();
    return !argv;
}
