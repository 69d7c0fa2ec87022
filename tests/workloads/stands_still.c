/* Stands in a signal handler until its input ends, and prints its return addresses. */
#include <execinfo.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static void handler(int number)
{
    void *returns[32];
    for (int count = backtrace(returns, 32), at = 0; at < count; at++)
        printf("%ld ", (long)returns[at]);
    puts("");
    fflush(stdout);
    _exit(read(0, &number, 1));
}

/* The signal comes at its first instruction, so the address before it is another function's. */
__attribute__((noinline)) static void traps(void)
{
    __builtin_trap();
}

static inline __attribute__((always_inline)) void inlined(void (*volatile call)(void))
{
    call();
}

int main(void)
{
    signal(SIGILL, handler);
    inlined(traps);
    return 1;
}
