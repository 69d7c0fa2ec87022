/* Threads and children: each gets its own dice, and none leaves the shim behind unnoticed. */
#include "shim.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define ERROR_FOR(id) (watching(id) ? plain_error(id, CALLER) : 0)
#define PRELOAD_VARIABLE "LD_PRELOAD="
#define PROBES 16

static uint64_t next_child(void) { return mix(thread.lineage, ++thread.children) ?: 1; }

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
    int error = ERROR_FOR(F_PTHREAD_CREATE);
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

static void before_fork(void) { ADD(state->totals.forks_under_way, 1); }
static void in_parent(void) { thread.children++; }

static void in_child(void)
{
    thread = (struct thread){.lineage = next_child()};
    process.lineage = thread.lineage;
    process.threaded = false;
    add_pid(process.pid = KERNEL(getpid, 0));
    ADD(state->totals.forks_under_way, -1);
}

void follow_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

WRAP(pid_t, fork, void)
{
    int error = ERROR_FOR(F_FORK);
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
    int error = watching(F_FORK) ? plain_error(F_FORK, caller) : 0;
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

/* A program is announced before it starts, and strikes itself off when the shim loads in it. */
static struct start *announce(uint64_t lineage, const char *path)
{
    for (unsigned probe = 0; probe < PROBES; probe++) {
        struct start *slot = &state->starts[(lineage + probe) % MAX_STARTS];
        if (SWAP(slot->lineage, 0, lineage)) {
            slot->passed_on = false;
            if (base_name(path) != path && *path != '/')
                locate(AT_FDCWD, path, slot->path, sizeof slot->path);
            else
                append(slot->path, slot->path + sizeof slot->path, path);
            return slot;
        }
    }
    ADD(state->totals.starts_unrecorded, 1);
    return NULL;
}

void report_arrival(void)
{
    for (unsigned probe = 0; probe < PROBES; probe++) {
        struct start *slot = &state->starts[(process.lineage + probe) % MAX_STARTS];
        if (slot->lineage == process.lineage) {
            slot->passed_on = true;
            if (same(base_name(process.started_as), base_name(slot->path)))
                slot->lineage = 0;
        }
    }
}

/* One way of starting a program. */
struct starter {
    long (*run)(const struct starter *self, char **environment);
    const char *path;
    char *const *arguments;
    void *next;
    pid_t *pid;
    const void *first, *second;
    int fd, flags;
    long failure; /* 0 if every result but 0 is one */
};

static const char *find_shim(const char *preload)
{
    for (; *preload; preload++)
        if (after(preload, process.shim))
            return preload;
    return NULL;
}

static const char *preload_in(char *const *environment)
{
    const char *preload = "";
    for (; environment && *environment; environment++)
        preload = after(*environment, PRELOAD_VARIABLE) ?: preload;
    return preload;
}

/* A 32-bit loader would complain of the shim, and musl's would refuse to start the program. */
static bool is_foreign(const char *path)
{
    char start[1024] = "";
    long fd = KERNEL(open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return false;
    KERNEL(pread64, fd, start, sizeof start - 1, 0);
    KERNEL(close, fd);
    for (size_t at = 0; after(start, "\177ELF") && at < sizeof start; at++)
        if (after(start + at, "/ld-musl-"))
            return true;
    return after(start, "\177ELF\1");
}

/* Runs with the shim put back in the environment. Where the child couldn't load it (bpfsee has
 * ended, the root has changed, or it is foreign), it is taken out. */
static long start_program(const struct starter *starter, char *const *environment)
{
    const char *theirs = preload_in(environment), *ours = start() ? find_shim(theirs) : NULL;
    if (!start() || (!process.managed && !ours))
        return starter->run(starter, (char **)environment);
    const char *path = starter->path ?: "";
    bool loadable = !process.managed || (KERNEL(access, process.shim, R_OK) == 0 &&
                                         !(base_name(path) != path && is_foreign(path)));

    char preload[sizeof PRELOAD_VARIABLE + length(process.shim) + 1 + length(theirs)];
    char *end = preload + sizeof preload, *list = append(preload, end, PRELOAD_VARIABLE);
    if (loadable && !ours)
        append(append(append(list, end, process.shim), end, *theirs ? ":" : ""), end, theirs);
    else
        append(list, end, theirs);
    if (!loadable && ours) {
        const char *rest = ours + length(process.shim);
        append(list + (ours - theirs), end, rest + (*rest != 0));
    }
    uint64_t lineage = next_child();
    char name[sizeof LINEAGE_VARIABLE + 16], *name_end = name + sizeof name;
    append_number(append(name, name_end, LINEAGE_VARIABLE), name_end, lineage, 16);

    size_t count = 0;
    while (environment && environment[count])
        count++;
    char *changed[count + 3], **at = changed;
    for (size_t index = 0; index < count; index++)
        if (!after(environment[index], PRELOAD_VARIABLE) &&
            !after(environment[index], LINEAGE_VARIABLE))
            *at++ = environment[index];
    if (*list)
        *at++ = preload;
    if (loadable)
        *at++ = name;
    *at = NULL;

    struct start *slot = process.managed ? announce(lineage, path) : NULL;
    long result = starter->run(starter, changed);
    if (slot && (starter->failure ? result == starter->failure : result != 0))
        SWAP(slot->lineage, lineage, 0);
    return result;
}

static long run_exec(const struct starter *self, char **environment)
{
    int (*next)(const char *, char *const *, char **) = self->next;
    return next(self->path, self->arguments, environment);
}

static int execute(void *caller, struct starter starter, char *const *environment)
{
    int error = watching(F_EXEC) ? plain_error(F_EXEC, caller) : 0;
    return error ? fail_with(error) : start_program(&starter, environment);
}

#define EXEC(real, environment) \
    execute(CALLER, (struct starter){run_exec, path, arguments, .next = NEXT(real)}, environment)
#define PROGRAM const char *path, char *const *arguments
WRAP(int, execve, PROGRAM, char *const *environment) { return EXEC(execve, environment); }
WRAP(int, execvpe, PROGRAM, char *const *environment) { return EXEC(execvpe, environment); }
WRAP(int, execv, PROGRAM) { return EXEC(execve, environ); }
WRAP(int, execvp, PROGRAM) { return EXEC(execvpe, environ); }

#define EXEC_LIST(name, real, environment)                       \
    WRAP(int, name, const char *path, char *first, ...)          \
    {                                                            \
        va_list rest;                                            \
        size_t count = 1;                                        \
        va_start(rest, first);                                   \
        for (char *word = first; word; word = va_arg(rest, char *)) \
            count++;                                             \
        va_end(rest);                                            \
        char *arguments[count];                                  \
        arguments[0] = first;                                    \
        va_start(rest, first);                                   \
        for (size_t index = 1; index < count; index++)           \
            arguments[index] = va_arg(rest, char *);             \
        char **variables = environment;                          \
        va_end(rest);                                            \
        return EXEC(real, variables);                            \
    }
EXEC_LIST(execl, execve, environ)
EXEC_LIST(execlp, execvpe, environ)
EXEC_LIST(execle, execve, va_arg(rest, char **))

static long run_execveat(const struct starter *self, char **environment)
{
    long error = KERNEL(execveat, self->fd, self->first, self->arguments, environment, self->flags);
    return fail_with(-error);
}

static int execute_at(void *caller, int fd, PROGRAM, char *const *environment, int flags)
{
    char name[NAME_SIZE];
    locate(fd, path, name, sizeof name);
    struct starter starter = {run_execveat, name, arguments, .first = path, .fd = fd,
                              .flags = flags};
    return execute(caller, starter, environment);
}

EXPORT int execveat(int fd, PROGRAM, char *const *environment, int flags)
{
    return execute_at(CALLER, fd, path, arguments, environment, flags);
}

EXPORT int fexecve(int fd, char *const *arguments, char *const *environment)
{
    return execute_at(CALLER, fd, "", arguments, environment, AT_EMPTY_PATH);
}

static long run_spawn(const struct starter *self, char **environment)
{
    int (*next)(pid_t *, const char *, const void *, const void *, char *const *, char **) =
        self->next;
    pid_t pid;
    int error = next(&pid, self->path, self->first, self->second, self->arguments, environment);
    if (!error && self->pid)
        *self->pid = pid;
    if (!error && start())
        add_pid(pid); /* it may be in a session of its own before it can say so */
    return error;
}

#define SPAWN(name)                                                                               \
    WRAP(int, name, pid_t *pid, const char *path, const void *actions, const void *attributes,    \
         char *const *arguments, char *const *environment)                                        \
    {                                                                                             \
        struct starter starter = {run_spawn, path, arguments, NEXT(name), pid, .first = actions,  \
                                  .second = attributes};                                          \
        return ERROR_FOR(F_POSIX_SPAWN) ?: start_program(&starter, environment);                  \
    }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/* A hunt must see the crash of a child whose parent carries on. */
static void died_of(int signal)
{
    if (start() && signal < 64)
        __atomic_fetch_or(&state->totals.child_signals, 1ull << signal, __ATOMIC_RELAXED);
}

static int reaped(int status)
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

WRAP(int, pclose, FILE *stream)
{
    forget(stream->_fileno);
    return reaped(NEXT(pclose)(stream));
}

/* system and popen read `environ` themselves. With threads about it can't be swapped, so the
 * shell goes as it is, and is counted if that leaves the shim behind. */
static long run_shell(const struct starter *self, char **environment)
{
    long (*next)(const void *, const void *) = self->next;
    char **saved = environ;
    bool swap = !process.threaded;
    if (swap)
        environ = environment;
    long result = next(self->first, self->second);
    if (swap)
        environ = saved;
    return result;
}

static long start_shell(void *next, const char *command, const char *mode)
{
    struct starter starter = {run_shell, "/bin/sh", .next = next, .first = command, .second = mode,
                              .failure = LONG_MIN};
    if (process.threaded && start() && find_shim(preload_in(environ)))
        return run_shell(&starter, environ);
    return start_program(&starter, environ);
}

WRAP(int, system, const char *command) { return reaped(start_shell(NEXT(system), command, NULL)); }

WRAP(FILE *, popen, const char *command, const char *mode)
{
    FILE *stream = (FILE *)start_shell(NEXT(popen), command, mode);
    if (stream)
        forget(stream->_fileno);
    return stream;
}
