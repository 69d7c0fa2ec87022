/* Threads and forked children: each gets its own dice, and bpfsee hears how a child died. */
#include "shim.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

uint64_t next_child(void) { return mix(thread.lineage, ++thread.children) ?: 1; }

/* Records are lent to new threads, because the heap belongs to the program. */
static struct birth {
    uint64_t lineage; /* 0 while the record is free */
    void *(*routine)(void *), *argument;
} births[256];

static void *begin_thread(void *record)
{
    struct birth *lent = record, birth = *lent;
    lent->argument = NULL;
    __atomic_store_n(&lent->lineage, 0, __ATOMIC_RELEASE);
    thread.lineage = birth.lineage;
    return birth.routine(birth.argument);
}

WRAP(int, pthread_create, pthread_t *id, const pthread_attr_t *attributes,
     void *(*routine)(void *), void *argument)
{
    process.threaded = true;
    int error = error_for(F_PTHREAD_CREATE, CALLER);
    if (error)
        return error;
    uint64_t lineage = next_child();
    struct birth *birth = births;
    while (!SWAP(birth->lineage, 0, lineage))
        if (++birth == births + COUNT(births))
            birth = births, KERNEL(sched_yield, 0);
    birth->routine = routine;
    birth->argument = argument;
    if ((error = NEXT(pthread_create)(id, attributes, begin_thread, birth)))
        birth->argument = NULL, __atomic_store_n(&birth->lineage, 0, __ATOMIC_RELEASE);
    return error;
}

/* The list is a ring. A process that still runs keeps its place, however many come after it. */
void add_pid(pid_t pid)
{
    for (int tries = 0; tries < MAX_PIDS; tries++) {
        int32_t *place = &state->pids[ADD(state->totals.pids, 1) % MAX_PIDS], old = *place;
        if ((!old || OWN(OWN_KILL, kill, old, 0) == -ESRCH) && SWAP(*place, old, pid))
            return;
    }
    ADD(state->totals.pids_dropped, 1);
}

/* bpfsee sets `doomed` and then reads the list, so one of the two sees the other. */
void enlist(void)
{
    process.pid = KERNEL(getpid, 0);
    if (process.managed)
        add_pid(process.pid);
    if (state->totals.doomed)
        KERNEL(kill, process.pid, SIGKILL);
}

static void before_fork(void) { ADD(state->totals.forks_under_way, 1); }
static void in_parent(void) { thread.children++; }

static void in_child(void)
{
    thread = (struct thread){.lineage = next_child()};
    process.lineage = thread.lineage;
    process.threaded = false;
    enlist();
    ADD(state->totals.forks_under_way, -1);
}

void follow_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

WRAP(pid_t, fork, void)
{
    int error = error_for(F_FORK, CALLER);
    if (error)
        return fail_with(error);
    pid_t pid = NEXT(fork)();
    if (pid < 0 && start())
        ADD(state->totals.forks_under_way, -1);
    return pid;
}

/* vfork's child borrows the caller's stack, so no frame of ours may be under it: this chooses
 * where to go, and the stub below jumps there. */
static struct symbol symbol_vfork = {"vfork", NULL};
static pid_t refused(void) { return -1; }

__attribute__((used)) static void *choose_vfork(void *caller)
{
    int error = error_for(F_FORK, caller);
    if (error)
        return fail_with(error), (void *)refused;
    thread.vforked = true;
    return ADDRESS(symbol_vfork);
}

__asm__(".pushsection .text\n.globl vfork\n.type vfork, @function\n"
        "vfork: .cfi_startproc\n"
        "mov (%rsp), %rdi\n"
        "push %rax\n.cfi_adjust_cfa_offset 8\n"
        "call choose_vfork\n"
        "pop %rcx\n.cfi_adjust_cfa_offset -8\n"
        "jmp *%rax\n"
        ".cfi_endproc\n.size vfork, . - vfork\n.popsection");

/* A hunt must see the crash of a child whose parent carries on. */
static void died_of(int signal)
{
    if (start() && signal < 64)
        __atomic_fetch_or(&state->totals.child_signals, 1ull << signal, __ATOMIC_RELAXED);
}

int reaped(int status)
{
    if (status != -1 && WIFSIGNALED(status))
        died_of(WTERMSIG(status));
    return status;
}

#define WAIT(name, parameters, arguments)            \
    WRAP(pid_t, name, LIST parameters)               \
    {                                                \
        int spare;                                   \
        status = status ?: &spare;                   \
        pid_t found = NEXT(name) arguments;          \
        if (found > 0)                               \
            reaped(*status);                         \
        return found;                                \
    }
WAIT(wait, (int *status), (status))
WAIT(waitpid, (pid_t pid, int *status, int options), (pid, status, options))
WAIT(wait3, (int *status, int options, void *usage), (status, options, usage))
WAIT(wait4, (pid_t pid, int *status, int options, void *usage), (pid, status, options, usage))

WRAP(int, waitid, idtype_t type, id_t id, siginfo_t *info, int options)
{
    int result = NEXT(waitid)(type, id, info, options);
    if (result == 0 && info && (info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED))
        died_of(info->si_status);
    return result;
}
