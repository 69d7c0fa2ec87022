/* A handler interrupts library calls, and makes the same ones. With an argument, it runs on a stack
 * above the program's. Prints how often each was made. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <wchar.h>

static wchar_t from[8], to[8];
static volatile long interruptions;

/* wmemcpy ends in a jump to memcpy. */
static void work(void)
{
    wmemcpy(to, from, 4);
    memcpy(to, from, 4);
}

static void on_alarm(int number)
{
    work();
    interruptions++;
}

int main(int count, char **arguments)
{
    char room[1 << 16];
    stack_t stack = {room, 0, sizeof room};
    if (count > 1)
        sigaltstack(&stack, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_ONSTACK}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 700}, {0, 700}}, NULL);
    long rounds = 0;
    for (; interruptions < 200; rounds++)
        work();
    signal(SIGALRM, SIG_IGN);
    printf("%ld\n", rounds + interruptions);
}
