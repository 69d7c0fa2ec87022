/* Does what a library inside the process could get wrong. Each argument names a scene. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define SCENE static __attribute__((noinline)) void
static void *volatile sink;
static char **arguments;

#ifdef OWN_MALLOC
/* The compiler knows which registers these leave alone, and their callers rely on that. */
static _Alignas(16) char pool[1 << 20];
static size_t used;
__attribute__((noinline)) void *malloc(size_t size)
{
    used += (size + 31) & -16;
    return pool + used - ((size + 15) & -16);
}
__attribute__((noinline)) void free(void *block) { sink = (void *)~(size_t)block; }
void *calloc(size_t count, size_t size) { return malloc(count * size); }
void *realloc(void *old, size_t size) { return old ? memmove(malloc(size), old, size) : malloc(size); }
#endif

SCENE lose(size_t size)
{
    sink = malloc(size);
    sink = NULL;
}

SCENE lose_one(void) { lose(77); }

SCENE look_around(void)
{
    char **entry = environ;
    while (*entry)
        puts(*entry++);
    const Elf64_auxv_t *fact = (void *)(entry + 1);
    while (fact->a_type && fact->a_type != AT_PAGESZ)
        fact++;
    printf("page %lu, descriptor %d\n", fact->a_un.a_val, dup(0));
    for (int number = 1; number < SIGRTMAX; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        printf("%d", action.sa_handler == SIG_DFL);
    }
    stack_t stack;
    sigaltstack(NULL, &stack);
    errno = 1234;
    free(sink = malloc(10));
    int error = errno;
    Dl_info place;
    dladdr(dlsym(RTLD_DEFAULT, "malloc"), &place);
    printf("\nstack %d, errno %d, malloc in %s\n", stack.ss_flags, error, place.dli_fname);
    fflush(stdout);
}

SCENE keep_registers(void)
{
    long a = getpid() != 0, b = a + 1, c = b * 3, d = c + b, e = d * c;
    for (int round = 0; round < 100; round++) {
        free(malloc(16));
        a += b ^ e, b += c, c ^= d, d += e, e ^= a;
    }
    printf("%ld\n", a + b + c + d + e);
}

SCENE reuse_blocks(void)
{
    static void *volatile *kept;
    for (size_t size = 48; size < 100000; size *= 40) {
        void *volatile *block = malloc(size);
        block[size / 8 - 2] = malloc(55);
        free((void *)block);
        block = malloc(size);
        block[0] = (void *)kept;
        kept = block;
    }
}

SCENE grow_past_request(void)
{
    char *block = malloc(17);
    size_t usable = malloc_usable_size(block);
    ((void **)block)[usable / 8 - 1] = &usable;
    block = realloc(block, 4000);
    printf("kept %d\n", ((void **)block)[usable / 8 - 1] == &usable);
    free(block);
}

static void use_plugin(void *plugin)
{
    void *(*swap)(void *) = dlsym(plugin, "free_theirs_and_lose");
    swap(arguments[0][0] == 'd' ? malloc(88) : NULL);
    arguments++;
}
SCENE deepbind(void) { use_plugin(dlopen(arguments[1], RTLD_NOW | RTLD_DEEPBIND)); }
SCENE namespace(void) { use_plugin(dlmopen(LM_ID_NEWLM, arguments[1], RTLD_NOW)); }
SCENE swap_plugins(void)
{
    for (int round = 0; round < 4; round++) {
        void *plugin = dlopen(arguments[1 + round % 2], RTLD_NOW);
        ((void *(*)(void *))dlsym(plugin, "free_theirs_and_lose"))(NULL);
        dlclose(plugin);
    }
    arguments += 2;
}

SCENE small_fiber(void)
{
    static ucontext_t here, there;
    char *stack = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack, 4096, PROT_NONE);
    getcontext(&there);
    there.uc_stack = (stack_t){.ss_sp = stack + 4096, .ss_size = 4096};
    there.uc_link = &here;
    makecontext(&there, lose_one, 0);
    swapcontext(&here, &there);
    munmap(stack, 8192);
}

SCENE start_children(void)
{
    char *self = realpath("/proc/self/exe", NULL), *words[] = {self, "lose_one", NULL}, line[4096];
    pid_t pid;
    clearenv();
    posix_spawn(&pid, self, NULL, NULL, words, NULL);
    if (!vfork())
        _exit(execv(self, words));
    if (!vfork())
        _exit(execv("/nonexistent", words));
    if (!fork())
        _exit(fexecve(open(self, O_RDONLY), words, (char *[]){NULL}));
    if (!syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)) {
        lose_one();
        _exit(0);
    }
    while (wait(NULL) > 0)
        continue;
    snprintf(line, sizeof line, "%s lose_one", self);
    pclose(popen(line, "r"));
    free(self);
}

SCENE limit_addresses(void)
{
    setrlimit(RLIMIT_AS, &(struct rlimit){400 << 20, 400 << 20});
    printf("room %d\n", (sink = malloc(100 << 20)) != NULL);
    free(sink);
}

#define ON(name, action) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)
static void install(struct sock_filter *steps, size_t size)
{
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){size / sizeof *steps, steps}))
        abort();
}

SCENE sandbox(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ON(brk, SECCOMP_RET_ALLOW),
        ON(getrandom, SECCOMP_RET_ALLOW),      ON(exit_group, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    install(steps, sizeof steps);
}

/* Runs the rest of the arguments as a strict container would. */
SCENE contain(void)
{
    const unsigned refusal = SECCOMP_RET_ERRNO | EPERM;
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ON(bpf, refusal), ON(perf_event_open, refusal),
        ON(ptrace, refusal), ON(process_vm_readv, refusal), ON(unshare, refusal),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    install(steps, sizeof steps);
    execvp(arguments[1], arguments + 1);
}

static void *churn(void *started)
{
    for (void *held = malloc(99);; __atomic_store_n((int *)started, 1, __ATOMIC_RELEASE)) {
        void *volatile next = malloc(99);
        free(held);
        held = next;
    }
    return NULL;
}

SCENE busy_thread(void)
{
    static int started;
    pthread_t thread;
    pthread_create(&thread, NULL, churn, &started);
    while (!__atomic_load_n(&started, __ATOMIC_ACQUIRE))
        sched_yield();
}

SCENE overflow_stack(void)
{
    volatile char frame[1000] = {0};
    if (!frame[0])
        overflow_stack();
    frame[1] = 0;
}

static void raise_again(int number) { raise(number); }
SCENE one_shot_handler(void)
{
    sysv_signal(SIGTERM, raise_again);
    raise(SIGTERM);
}

SCENE await_input(void)
{
    write(1, "ready\n", 6);
    read(0, &(char){0}, 1);
}

int main(int count, char **words)
{
    for (arguments = words + 1; arguments < words + count; arguments++) {
#define PLAY(scene) if (!strcmp(*arguments, #scene)) scene(); else
        PLAY(lose_one) PLAY(look_around) PLAY(keep_registers) PLAY(reuse_blocks)
        PLAY(grow_past_request) PLAY(deepbind) PLAY(namespace) PLAY(swap_plugins) PLAY(small_fiber)
        PLAY(start_children) PLAY(limit_addresses) PLAY(sandbox) PLAY(contain) PLAY(busy_thread)
        PLAY(overflow_stack) PLAY(one_shot_handler) PLAY(await_input)
        return 2;
    }
}
