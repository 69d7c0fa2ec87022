/* Scenes in which a careless tracer would hang or mislead a program. Each prints "ok". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

static int verdict(int is_right)
{
    dprintf(1, is_right ? "ok\n" : "wrong\n");
    return !is_right;
}

static void do_nothing(int number) { (void)number; }

/* Starts a child that keeps sending the signal to this process. */
static void be_pestered(int number)
{
    pid_t parent = getpid();
    if (fork())
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (getppid() == parent && !kill(parent, number))
        usleep(5000);
    _exit(0);
}

/* The reader goes away in the middle of a write, which then raises a SIGPIPE that is ignored. */
static int broken_pipe(void)
{
    static char data[1 << 20];
    int ends[2];
    signal(SIGPIPE, SIG_IGN);
    pipe(ends);
    if (!fork())
        _exit(read(ends[0], data, 1));
    close(ends[0]);
    ssize_t written = write(ends[1], data, sizeof data);
    return verdict(0 < written && written < sizeof data);
}

static int socket_timeout(void)
{
    int pair[2];
    char byte;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    struct timeval timeout = {0, 400000};
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    be_pestered(SIGWINCH);
    return verdict(read(pair[0], &byte, 1) < 0 && errno == EAGAIN);
}

static void *raise_for_ever(void *unused)
{
    for (;;)
        raise(SIGUSR1);
}

/* The main thread stops at a dlopen while newer threads keep the tracer busy. */
static int signal_storm(void)
{
    pthread_t thread;
    signal(SIGUSR1, do_nothing);
    for (int each = 0; each < 16; each++)
        pthread_create(&thread, NULL, raise_for_ever, NULL);
    return verdict(dlopen("libm.so.6", RTLD_NOW) != NULL);
}

/* As PID 1, it never gets a SIGTERM that it doesn't handle, but a crash does kill it. */
static int init(void)
{
    struct epoll_event event;
    be_pestered(SIGTERM);
    verdict(!epoll_wait(epoll_create(1), &event, 1, 100));
    return *(volatile int *)0;
}

static volatile int is_loading, has_loaded;

static void *exec_when_main_stops(void *program)
{
    char stat[256] = {};
    sprintf(stat, "/proc/self/task/%d/stat", getpid());
    int fd = open(stat, O_RDONLY);
    while (!has_loaded && !(is_loading && pread(fd, stat, 255, 0) && strstr(stat, ") t ")))
        usleep(100);
    usleep(1000);
    execl(program, program, "count", NULL);
    return NULL;
}

static int exec_in_dlopen(char *program)
{
    pthread_t thread;
    pthread_create(&thread, NULL, exec_when_main_stops, program);
    is_loading = 1;
    dlopen("libm.so.6", RTLD_NOW);
    has_loaded = 1;
    return pause();
}

static int count(void)
{
    for (int each = 0; each < 100; each++)
        getppid();
    return verdict(1);
}

/* Leaves a child that waits for a line of input, under signals that it ignores. */
static int leave_behind(void)
{
    struct epoll_event event = {EPOLLIN};
    int ready[2], waiter = epoll_create(1);
    epoll_ctl(waiter, EPOLL_CTL_ADD, 0, &event);
    pipe(ready);
    if (!fork()) {
        if (!fork()) { /* This one stops for a signal all the time. */
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            signal(SIGALRM, do_nothing);
            ualarm(5000, 5000);
            for (int turn = 0;; turn++) {
                pause();
                if (turn == 20)
                    kill(getppid(), SIGWINCH);
                if (turn == 40)
                    write(ready[1], "", 1);
            }
        }
        return verdict(epoll_wait(waiter, &event, 1, 600000) == 1);
    }
    return read(ready[0], &event, 1) != 1;
}

int main(int argc, char **argv)
{
    const char *scene = argv[1];
    cpu_set_t one_cpu = {}; /* If a scene goes wrong it can spin. */
    CPU_SET(sched_getcpu(), &one_cpu);
    sched_setaffinity(0, sizeof one_cpu, &one_cpu);
    return !strcmp(scene, "broken-pipe")      ? broken_pipe()
           : !strcmp(scene, "socket-timeout") ? socket_timeout()
           : !strcmp(scene, "signal-storm")   ? signal_storm()
           : !strcmp(scene, "init")           ? init()
           : !strcmp(scene, "exec-in-dlopen") ? exec_in_dlopen(argv[0])
           : !strcmp(scene, "leave-behind")   ? leave_behind()
                                              : count();
}
