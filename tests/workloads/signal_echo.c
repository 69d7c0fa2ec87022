// Prints each signal that it gets and each line that it reads, until end of input or SIGRTMIN+1.
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

int main(void)
{
    int numbers[] = {SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGRTMIN, SIGRTMIN + 1};
    sigset_t set;
    sigemptyset(&set);
    for (unsigned i = 0; i < sizeof numbers / sizeof *numbers; i++)
        sigaddset(&set, numbers[i]);
    sigprocmask(SIG_BLOCK, &set, NULL);
    struct pollfd sources[] = {{signalfd(-1, &set, 0), POLLIN, 0}, {0, POLLIN, 0}};
    dprintf(1, "ready %d.\n", getpid());
    for (int signals = 0; poll(sources, 2, 30000) > 0;) {
        struct signalfd_siginfo signal;
        char line[100];
        ssize_t length;
        if (sources[0].revents && read(sources[0].fd, &signal, sizeof signal) > 0) {
            if (signal.ssi_signo == (unsigned)SIGRTMIN + 1)
                return signals;
            dprintf(1, "signal %u is number %d.\n", signal.ssi_signo, ++signals);
        } else if ((length = read(0, line, sizeof line)) > 0) {
            dprintf(1, "read %.*s", (int)length, line);
        } else {
            return signals;
        }
    }
    return 99;
}
