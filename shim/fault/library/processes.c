/* Threads and forked children: each gets its own dice, and bpfsee hears how a child died. */
#include "shim.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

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
    this_thread.lineage = birth.lineage;
    return birth.routine(birth.argument);
}

WRAP(int, pthread_create, pthread_t *id, const pthread_attr_t *attributes,
     void *(*routine)(void *), void *argument)
{
    shim.threaded = true;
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

/* bpfsee sets `doomed` and then reads the list, so one of the two sees the other. */
void enlist(void)
{
    this_process.pid = KERNEL(getpid, 0);
    if (shim.managed && !this_process.sandboxed)
        add_pid(this_process.pid);
    if (state->totals.doomed)
        KERNEL(kill, this_process.pid, SIGKILL);
}

static void before_fork(void) { ADD(state->totals.forks_under_way, 1); }
static void in_parent(void) { this_thread.children++; }

static void in_child(void)
{
    this_thread = (struct faulted_thread){.lineage = next_child()};
    this_process.lineage = this_thread.lineage;
    shim.threaded = false;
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
    if (pid > 0 && this_process.sandboxed) /* The child may not ask for its PID. */
        add_pid(pid);
    return pid;
}

/* vfork's child borrows the caller's stack, so no frame of ours may be under it: this chooses
 * where to go, and the wrapper jumps there. */
static struct symbol symbol_vfork = {.name = "vfork"};
static pid_t refused(void) { return -1; }

__attribute__((used)) static void *choose_vfork(long first, long second, void *caller)
{
    (void)first, (void)second;
    int error = error_for(F_FORK, caller);
    if (error)
        return fail_with(error), (void *)refused;
    this_thread.vforked = true;
    return ADDRESS(symbol_vfork);
}

JUMPING_WRAPPER(vfork, choose_vfork);

/* A fault in a child can make its parent crash or hang. */
static void note_ended_child(int signal)
{
    if (!start())
        return;
    if (signal)
        died_of(signal);
    if (state->totals.any_fired)
        watch_for_death();
}

int reaped(int status)
{
    if (status != -1)
        note_ended_child(WIFSIGNALED(status) ? WTERMSIG(status) : 0);
    return status;
}

static int wait_error(void *caller, int options)
{
    struct call call = {F_WAITPID, caller, .fd = -1};
    describe_call(&call, SYS_wait4, (long[6]){[2] = options});
    return watching(F_WAITPID) ? decide(&call) : 0;
}

#define WAIT(name, parameters, arguments, options)                 \
    WRAP(pid_t, name, LIST parameters)                             \
    {                                                              \
        int spare, error = wait_error(CALLER, options);            \
        status = status ?: &spare;                                 \
        pid_t found = error ? fail_with(error) : NEXT(name) arguments; \
        if (found > 0)                                             \
            reaped(*status);                                       \
        return found;                                              \
    }
WAIT(wait, (int *status), (status), 0)
WAIT(waitpid, (pid_t pid, int *status, int options), (pid, status, options), options)
WAIT(wait3, (int *status, int options, void *usage), (status, options, usage), options)
WAIT(wait4, (pid_t pid, int *status, int options, void *usage), (pid, status, options, usage),
     options)

WRAP(int, waitid, idtype_t type, id_t id, siginfo_t *info, int options)
{
    int error = wait_error(CALLER, options);
    int result = error ? fail_with(error) : NEXT(waitid)(type, id, info, options);
    if (result == 0 && info)
        note_ended_child(info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED
                             ? info->si_status
                             : 0);
    return result;
}

#define EXIT(name)                                           \
    WRAP(void, name, int status)                             \
    {                                                        \
        if (start() && state->plan.options & TRIAL)          \
            record_exit(CALLER, 1);                          \
        NEXT(name)(status);                                  \
    }
EXIT(exit)
EXIT(_exit)
