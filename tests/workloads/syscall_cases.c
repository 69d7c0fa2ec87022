/* Makes a fixed set of system calls. The argument names the case. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static char **arguments;
static int ends[2];
static char byte;

static void *ask_parent(void *times)
{
    for (long done = 0; done < (long)times; done++)
        syscall(SYS_getppid);
    return NULL;
}

static void *named_worker(void *number)
{
    char name[16];
    snprintf(name, sizeof name, "worker-%ld", (long)number);
    prctl(PR_SET_NAME, name);
    return ask_parent((void *)(1000 * (long)number));
}

static void mix(void)
{
    for (int done = 0; done < 5; done++)
        open("/no/such/file", O_RDONLY);
    close(-1);
    syscall(999);
    syscall(-1);
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    send(ends[0], "abc", 3, 0);
    recv(ends[1], &byte, 1, 0);
    for (int child = 0; child < 3; child++) {
        if (!(child ? fork() : vfork())) {
            execl("/bin/true", "true", NULL);
            _exit(1);
        }
        wait(NULL);
    }
    syscall(SYS_execveat, AT_FDCWD, "/bin/true", (char *[]){"true", NULL}, environ, 0);
}

static void threads(void)
{
    pthread_t workers[4];
    for (long at = 0; at < 4; at++)
        pthread_create(&workers[at], NULL, named_worker, (void *)(at + 1));
    for (int at = 0; at < 4; at++)
        pthread_join(workers[at], NULL);
}

static void churn(void)
{
    for (int done = atoi(arguments[2]); done; done--) {
        pthread_t thread;
        pthread_create(&thread, NULL, ask_parent, (void *)3);
        pthread_join(thread, NULL);
    }
}

static void *wait_in_read(void *unused) { return (void *)read(ends[0], &byte, 1); }

static void *wait_in_epoll(void *unused)
{
    struct epoll_event event;
    return (void *)(long)epoll_wait(epoll_create(1), &event, 1, -1);
}

static void start_waiters(void)
{
    pthread_t thread;
    pipe(ends);
    pthread_create(&thread, NULL, wait_in_read, NULL);
    pthread_create(&thread, NULL, wait_in_epoll, NULL);
    usleep(200000);
}

static void *run_true(void *unused)
{
    ask_parent((void *)7);
    return (void *)(long)execl("/bin/true", "true", NULL);
}

static void exec_from_thread(void)
{
    pthread_t thread;
    start_waiters();
    pthread_create(&thread, NULL, run_true, NULL);
    pause();
}

static void do_nothing(int number) {}
static void feed(int number) { write(ends[1], "x", 1); }

static void interrupt_soon(void (*handler)(int), int flags)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100000}, NULL);
}

static void signals(void)
{
    struct iovec one = {&byte, 1};
    pipe(ends);
    interrupt_soon(feed, SA_RESTART);
    syscall(SYS_readv, ends[0], &one, 1); /* twice, and succeeds */
    interrupt_soon(do_nothing, SA_SIGINFO);
    syscall(SYS_readv, ends[0], &one, 1); /* fails */
    interrupt_soon(do_nothing, SA_RESTART);
    pause(); /* fails all the same */
}

/* Under a filter that refuses them, tries the numbers from the second argument to the third. */
static void refused(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16), /* the first argument */
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0x5eed, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}))
        exit(1);
    for (long number = atoi(arguments[2]); number <= atoi(arguments[3]); number++)
        if (sizeof(long) == 4 || (number != 335 && number != 336)) /* they get past filters */
            syscall(number, 0x5eed, 0, 0, 0, 0, 0);
}

static void other_abis(void)
{
#ifndef __aarch64__
    long result = 20; /* getpid there, and writev here */
    asm volatile("int $0x80" : "+a"(result) : : "memory");
    syscall(1 << 30 | 39);
#endif
}

__attribute__((noinline)) static void sync_twice(void) { fsync(-1), fsync(-1), byte++; }
__attribute__((noinline)) static void sync_once(void) { fsync(-1), byte++; }
static void callers(void) { sync_twice(), sync_once(), sync_twice(), byte++; }

static void sleeps(void)
{
    for (int done = 0; done < 5; done++)
        usleep(20000);
}

/* Returns a copy of `text` whose page isn't in this process's page tables. */
static char *unloaded(const char *text)
{
    int file = memfd_create("path", 0);
    write(file, text, strlen(text) + 1);
    return mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0);
}

/* Takes paths in every way, under the folder that the second argument names. */
static void paths(void)
{
    struct sockaddr_un address = {AF_UNIX, "no.sock"};
    struct stat status;
    chdir(arguments[2]);
    mkdir("sub", 0700);
    int folder = open("./sub/", O_RDONLY);
    close(openat(folder, "made", O_CREAT | O_WRONLY, 0600));
    fstat(folder, &status); /* It has an empty path, which doesn't count. */
    renameat(folder, "made", AT_FDCWD, "moved");
    symlink("only/text", "link");
    chdir(unloaded("sub"));
    for (int done = 0; done < 3; done++)
        open(unloaded("../absent.conf"), O_RDONLY);
    access("../moved/below", F_OK);
    connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address);
    rmdir((char *)8);
    execl(unloaded("absent"), "absent", NULL);
    symlink("/bin/true", "program");
    execl(unloaded("program"), "true", NULL);
}

__attribute__((noinline)) static void take_lock(int file) { flock(file, LOCK_EX), byte++; }

/* Waits for the lock on the file that the second argument names. A child holds it for a while. */
static void slow_lock(void)
{
    pipe(ends);
    if (!fork()) {
        take_lock(open(arguments[2], O_RDONLY));
        write(ends[1], "x", 1);
        usleep(300000);
        _exit(0);
    }
    int file = open(arguments[2], O_RDONLY);
    while (read(ends[0], &byte, 1) != 1)
        ;
    take_lock(file);
    wait(NULL);
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void *wait_for_mutex(void *unused) { return (void *)(long)pthread_mutex_lock(&mutex); }
static void *wait_for_writer(void *unused) { return (void *)(long)open("fifo", O_RDONLY); }

static void *wait_for_range(void *unused)
{
    return (void *)(long)lockf(open("range.lock", O_RDWR), F_LOCK, 0);
}

/* Blocks in four ways, in the folder that the second argument names. */
static void stuck(void)
{
    pthread_t thread;
    chdir(arguments[2]);
    pthread_mutex_lock(&mutex);
    pthread_create(&thread, NULL, wait_for_mutex, NULL);
    pthread_create(&thread, NULL, wait_for_writer, NULL);
    pthread_create(&thread, NULL, wait_for_range, NULL);
    printf("%p\n", &mutex), fflush(stdout);
    take_lock(open("whole.lock", O_RDONLY));
}

/* Says when it is ready. Then each line of input is a number of calls to make. */
static void serve(void)
{
    char line[32];
    start_waiters();
    while (puts("ready"), fflush(stdout), fgets(line, sizeof line, stdin))
        ask_parent((void *)atol(line));
}

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    {"mix", mix},         {"threads", threads},       {"churn", churn},
    {"signals", signals}, {"waiters", start_waiters}, {"exec-from-thread", exec_from_thread},
    {"refused", refused}, {"other-abis", other_abis}, {"callers", callers},
    {"sleeps", sleeps},   {"serve", serve},           {"paths", paths},
    {"stuck", stuck},     {"slow-lock", slow_lock},
};

int main(int count, char **words)
{
    arguments = words;
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++)
        if (count > 1 && !strcmp(words[1], cases[at].name))
            return cases[at].run(), 0;
    return 2;
}
