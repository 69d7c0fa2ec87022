/* Starting programs: each gets the shim and its own dice, or is reported as having run without. */
#include "shim.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define PRELOAD_VARIABLE "LD_PRELOAD="
#define PROBES 16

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
    if (base_name(path) == path) /* to be found in PATH */
        return false;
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

static bool is_in_reach(void)
{
    return !state->totals.over && KERNEL(access, process.shim, R_OK) == 0;
}

/* Runs with the shim put back in the environment. Where the child couldn't load it (bpfsee has
 * ended, the root has changed, or it is foreign), it is taken out. */
static long start_program(const struct starter *starter, char *const *environment)
{
    const char *theirs = preload_in(environment), *ours = start() ? find_shim(theirs) : NULL;
    if (!start() || (!process.managed && !ours))
        return starter->run(starter, (char **)environment);
    const char *path = starter->path ?: "";
    uint64_t lineage = next_child();
    /* This comes first: bpfsee ends the faults, and removes the shim once nothing is announced. */
    struct start *slot = process.managed && !state->totals.over ? announce(lineage, path) : NULL;
    bool loadable = !process.managed || (is_in_reach() && !is_foreign(path));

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
    int error = error_for(F_EXEC, caller);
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
    if (!error && start() && process.managed)
        add_pid(pid); /* it may be in a session of its own before it can say so */
    return error;
}

#define SPAWN(name)                                                                               \
    WRAP(int, name, pid_t *pid, const char *path, const void *actions, const void *attributes,    \
         char *const *arguments, char *const *environment)                                        \
    {                                                                                             \
        struct starter starter = {run_spawn, path, arguments, NEXT(name), pid, .first = actions,  \
                                  .second = attributes};                                          \
        return error_for(F_POSIX_SPAWN, CALLER) ?: start_program(&starter, environment);          \
    }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)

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
    char *ours = process.threaded && start() ? (char *)find_shim(preload_in(environ)) : NULL;
    if (!ours)
        return start_program(&starter, environ);
    if (process.managed && !is_in_reach()) /* the loader would complain; it skips separators */
        for (size_t left = length(process.shim); left; left--)
            ours[left - 1] = ':';
    return run_shell(&starter, environ);
}

WRAP(int, system, const char *command) { return reaped(start_shell(NEXT(system), command, NULL)); }

WRAP(FILE *, popen, const char *command, const char *mode)
{
    FILE *stream = (FILE *)start_shell(NEXT(popen), command, mode);
    if (stream)
        forget(stream->_fileno);
    return stream;
}
