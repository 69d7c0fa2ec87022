/* A handled signal ends a wait, and an ignored one comes as the handler returns. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

static void on_alarm(int number)
{
    (void)number;
    raise(SIGWINCH); /* It is blocked until the handler returns. */
}

int main(void)
{
    struct sigaction action = {.sa_handler = on_alarm};
    sigfillset(&action.sa_mask);
    sigaction(SIGALRM, &action, NULL);
    int ends[2], poller = epoll_create(1);
    struct epoll_event event;
    pipe(ends);
    ualarm(50000, 50000);
    int read_error = read(ends[0], &event, 1) < 0 ? errno : 0;
    int wait_error = epoll_wait(poller, &event, 1, -1) < 0 ? errno : 0;
    ualarm(0, 0);
    printf("%d %d\n", read_error == EINTR, wait_error == EINTR);
}
