/* Finds the plan, once in each process. */
#include "shim.h"

#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#define MANAGED_NAME "libbpfsee_run.so" /* bpfsee's copy, which has the state beside it */
#define DEFAULT_SEED 1

__thread struct thread thread __attribute__((tls_model("initial-exec")));
struct process process;
struct state *state;
bool idle[FUNCTIONS];

static enum { NEW, STARTING, ACTIVE, INERT } phase;

/* Not getenv: bash has its own, which doesn't work yet. */
static uint64_t number_in(const char *variable, int base, uint64_t otherwise)
{
    for (char **entry = environ; entry && *entry; entry++) {
        const char *value = after(*entry, variable);
        if (value && *value)
            return strtoull(value, NULL, base);
    }
    return otherwise;
}

static struct state *map(long fd, size_t size, int flags)
{
    long address = KERNEL(mmap, 0, size, PROT_READ | PROT_WRITE, flags, fd);
    return address < 0 ? NULL : (struct state *)address;
}

static struct state *shared_state(void)
{
    char path[PATH_MAX], *end = path + sizeof path;
    append(append(path, end, process.shim), end, ".state");
    long fd = KERNEL(openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    size_t size = KERNEL(lseek, fd, 0, SEEK_END);
    struct state *shared = size >= sizeof *shared ? map(fd, size, MAP_SHARED) : NULL;
    KERNEL(close, fd);
    return shared && shared->plan.size == sizeof *shared ? shared : NULL;
}

static struct state *state_from_environment(void)
{
    struct state *own = map(-1, sizeof *own, MAP_PRIVATE | MAP_ANONYMOUS);
    if (!own)
        return NULL;
    uint64_t chosen = span(F_READ, F_COPY_FILE_RANGE), copies = span(F_SENDFILE, F_COPY_FILE_RANGE);
    if (number_in("LIBSHORTRECV_NOREAD=", 10, 0))
        chosen &= ~(span(F_READ, F_RECVMSG) | copies);
    if (number_in("LIBSHORTRECV_NOWRITE=", 10, 0))
        chosen &= ~(span(F_WRITE, F_SENDMSG) | copies);
    if (number_in("LIBSHORTRECV_NOV=", 10, 0))
        chosen &= ~(span(F_READV, F_RECVMSG) | span(F_WRITEV, F_SENDMSG));
    own->plan.watched = own->plan.shortened = chosen;
    own->plan.seed = number_in("LIBSHORTRECV_SEED=", 10, DEFAULT_SEED);
    own->plan.short_chance = ALWAYS;
    own->plan.options = SMALL_PIPE_WRITES;
    return own;
}

static void prepare_trial(bool is_command)
{
    /* A limit of one byte also stops a core from going to a pipe; 0 doesn't. */
    struct rlimit no_core = {1, 1};
    KERNEL(setrlimit, RLIMIT_CORE, &no_core);
    if (is_command)
        KERNEL(prctl, PR_SET_PDEATHSIG, SIGKILL);
}

/* By the executable, or by the link or script that was run: `sh` as well as `dash`. */
static bool is_named(const char *globs)
{
    return matches(globs, process.exe) || matches(globs, process.started_as);
}

static bool join(void)
{
    const struct link_map *self = own_module();
    if (!self)
        return false;
    process.shim = self->l_name;
    process.managed = same(base_name(process.shim), MANAGED_NAME);
    if (!(state = process.managed ? shared_state() : state_from_environment()))
        return false;

    const struct plan *plan = &state->plan;
    enlist();
    process.lineage = thread.lineage = number_in(LINEAGE_VARIABLE, 16, 1);
    KERNEL(readlink, "/proc/self/exe", process.exe, sizeof process.exe - 1);
    process.started_as = (const char *)getauxval(AT_EXECFN) ?: process.exe;
    bool is_command = KERNEL(getppid, 0) == plan->parent;
    state->totals.command_loaded |= is_command;
    if (plan->options & TRIAL)
        prepare_trial(is_command);
    report_arrival();
    follow_forks();

    bool chosen = (!*plan->processes || is_named(plan->processes)) &&
                  !is_named(plan->skipped_processes);
    ADD(state->totals.images, 1);
    ADD(state->totals.skipped_images, !chosen);
    process.quirks = chosen ? plan->quirks : 0;
    for (int function = 0; function < FUNCTIONS; function++)
        idle[function] = !chosen || !(plan->watched >> function & 1);
    return true;
}

static void start_once(void)
{
    if (!SWAP(phase, NEW, STARTING))
        return;
    int saved = errno;
    bool joined = join();
    errno = saved;
    __atomic_store_n(&phase, joined ? ACTIVE : INERT, __ATOMIC_RELEASE);
}

/* Other libraries' constructors run before ours, so the first call starts the shim too, once libc
 * has an environment. */
bool start(void)
{
    if (phase == NEW && environ)
        start_once();
    return phase == ACTIVE;
}

__attribute__((constructor)) static void on_load(void) { start_once(); }

/* ASan otherwise refuses to run behind a preload. */
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
