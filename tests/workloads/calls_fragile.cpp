// Things that break when a return address is rewritten, or a process is stopped. Each part checks
// itself, and the output is the same traced and untraced.
#include <dlfcn.h>
#include <execinfo.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <stdexcept>

static char text[] = "some text";
static int numbers[] = {3, 1, 2};
static volatile long sink;

static void sort_with(int (*compare)(const void *, const void *))
{
    qsort(numbers, 3, sizeof *numbers, compare);
}

static void exceptions()
{
    int caught = 0;
    for (int round = 0; round < 20; round++)
        try {
            sort_with([](const void *, const void *) -> int { throw std::runtime_error(text); });
        } catch (const std::exception &) {
            caught++;
        }
    printf("caught %d\n", caught);
}

static void jumps()
{
    static jmp_buf place;
    static int landings;
    if (setjmp(place))
        landings++;
    if (landings < 20)
        sort_with([](const void *, const void *) -> int { longjmp(place, 1); });

    static sigjmp_buf rescue;
    signal(SIGSEGV, [](int) { siglongjmp(rescue, 1); });
    if (sigsetjmp(rescue, 1))
        landings++;
    if (landings < 100)
        sink = strlen((char *)sink);
    signal(SIGSEGV, SIG_DFL);
    printf("landed %d\n", landings);
}

static void cancellation()
{
    struct Guard {
        ~Guard() { puts("destructor ran"); }
    };
    static int ends[2];
    pthread_t thread;
    sink = pipe(ends);
    auto wait = [](void *) -> void * {
        Guard guard;
        return (void *)read(ends[0], text, 1);
    };
    pthread_create(&thread, nullptr, wait, nullptr);
    usleep(2000);
    pthread_cancel(thread);
    pthread_join(thread, nullptr);
}

static void introspection()
{
    printf("next %d\n", dlsym(RTLD_NEXT, "strlen") != nullptr);
    sort_with([](const void *, const void *) {
        void *frames[32];
        sink = backtrace(frames, 32);
        return 0;
    });
    printf("frames %ld\n", sink);
}

static void coroutines()
{
    static ucontext_t outer, inner;
    static char stack[1 << 16];
    static bool is_done;
    getcontext(&inner);
    inner.uc_stack = {stack, 0, sizeof stack};
    inner.uc_link = &outer;
    auto body = [] {
        sort_with([](const void *, const void *) { return swapcontext(&inner, &outer); });
        is_done = true;
    };
    makecontext(&inner, body, 0);
    int turns = 0;
    for (; !is_done; turns++) {
        swapcontext(&outer, &inner);
        sink = strlen(text);
    }
    printf("turns %d\n", turns);
}

static void report(const char *what, pid_t child)
{
    int status;
    waitpid(child, &status, WUNTRACED | WCONTINUED);
    printf("%s %#x\n", what, status);
}

static void seccomp()
{
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
    };
    sock_fprog filter = {4, rules};
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        _exit(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) + strlen(text));
    }
    report("filtered", child);
}

// A parent that would notice if its child were stopped at fork, exec or dlopen.
static void supervision(char *program)
{
    static volatile int signals;
    struct sigaction action = {};
    action.sa_handler = [](int) { signals = signals + 1; };
    action.sa_flags = SA_RESTART;
    sigaction(SIGCHLD, &action, nullptr);
    pid_t child = fork();
    if (!child)
        _exit(dlopen("libresolv.so.2", RTLD_NOW) ? execl(program, program, nullptr) : 9);
    report("supervised", child);
    printf("SIGCHLD %d\n", signals);
}

int main(int count, char **arguments)
{
    setvbuf(stdout, nullptr, _IOLBF, 0);
    exceptions();
    jumps();
    cancellation();
    introspection();
    coroutines();
    seccomp();
    for (int index = 1; index < count; index++)
        supervision(arguments[index]);
}
