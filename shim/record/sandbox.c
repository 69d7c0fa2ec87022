/* Keeps the library from making a system call that the program's seccomp filters would punish.
 *
 * It copies each filter that the program installs, and runs it before a call of its own. */
#include "record.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#define MAX_FILTERS 16

handler *on_other_syscall;
_Atomic bool is_clock_forbidden;

static struct sock_fprog filters[MAX_FILTERS];
static struct sock_filter copies[4 * BPF_MAXINSNS];
static _Atomic unsigned filter_count, copied_count;
static _Atomic bool allows_nothing;

/* An instruction that isn't known here counts as a refusal. */
static bool passes(const struct sock_fprog *filter, const struct seccomp_data *call)
{
    uint32_t value = 0;
    for (unsigned index = 0, count = __atomic_load_n(&filter->len, __ATOMIC_ACQUIRE); index < count; index++) {
        const struct sock_filter *step = &filter->filter[index];
        switch (step->code) {
        case BPF_LD | BPF_W | BPF_ABS:
            memcpy(&value, (const char *)call + step->k % sizeof *call / 4 * 4, 4);
            break;
        case BPF_ALU | BPF_AND | BPF_K: value &= step->k; break;
        case BPF_JMP | BPF_JA: index += step->k; break;
        case BPF_JMP | BPF_JEQ | BPF_K: index += value == step->k ? step->jt : step->jf; break;
        case BPF_JMP | BPF_JGT | BPF_K: index += value > step->k ? step->jt : step->jf; break;
        case BPF_JMP | BPF_JGE | BPF_K: index += value >= step->k ? step->jt : step->jf; break;
        case BPF_JMP | BPF_JSET | BPF_K: index += value & step->k ? step->jt : step->jf; break;
        case BPF_RET | BPF_K: return step->k == SECCOMP_RET_ALLOW || step->k == SECCOMP_RET_LOG;
        default: return false;
        }
    }
    return false;
}

static bool is_allowed(const struct seccomp_data *call)
{
    for (unsigned index = 0; index < filter_count && index < MAX_FILTERS; index++)
        if (!passes(&filters[index], call))
            return false;
    return !allows_nothing;
}

long checked_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    struct seccomp_data call = {number, SECCOMP_ARCH, (uintptr_t)checked_syscall,
                                {a, b, c, d, e, f}};
    return is_allowed(&call) ? raw_syscall(number, a, b, c, d, e, f) : FORBIDDEN;
}

/* `filter` is NULL for strict mode. */
static enum handling install(struct call *call, const struct sock_fprog *filter)
{
    /* A handler of ours can end the process as the signal would only with these calls. */
    static const int needed[] = {SYS_getpid, SYS_gettid, SYS_rt_sigaction, SYS_rt_sigreturn,
                                 SYS_tgkill};
    for (unsigned index = 0; index < COUNT(needed); index++) {
        struct seccomp_data sample = {.nr = needed[index], .arch = SECCOMP_ARCH};
        if (!filter || !passes(filter, &sample)) {
            stop_catching_signals();
            break;
        }
    }
    if (!filter)
        is_clock_forbidden = true;
    open_whole_arena(); /* That may be forbidden later. */
    call->result = call_original(call);
    if ((int)call->result < 0)
        return RETURN;
    unsigned first = filter ? ADD(copied_count, filter->len) : 0, index = ADD(filter_count, 1);
    if (filter && index < MAX_FILTERS && first + filter->len <= COUNT(copies)) {
        filters[index].filter =
            memcpy(copies + first, filter->filter, filter->len * sizeof *copies);
        atomic_thread_fence(memory_order_release);
        filters[index].len = filter->len;
    } else {
        allows_nothing = true;
    }
    return RETURN;
}

/* libseccomp tries for features with calls that must fail, and whose arguments are null. */
static enum handling on_seccomp_mode(struct call *call, bool is_strict, long filter)
{
    return is_strict || filter ? install(call, is_strict ? NULL : (void *)filter) : JUMP_ON;
}

static enum handling on_prctl_with(struct call *call, const long *given)
{
    if ((int)given[0] == PR_SET_TSC && given[1] == PR_TSC_SIGSEGV)
        is_clock_forbidden = true;
    if ((int)given[0] != PR_SET_SECCOMP)
        return JUMP_ON;
    return on_seccomp_mode(call, given[1] == SECCOMP_MODE_STRICT, given[2]);
}

static enum handling on_prctl(struct call *call) { return on_prctl_with(call, call->arguments); }

static enum handling on_syscall(struct call *call)
{
    const long *given = call->arguments + 1;
    long number = call->arguments[0];
    if (number == SYS_prctl)
        return on_prctl_with(call, given);
    if (number == SYS_seccomp && (unsigned)given[0] <= SECCOMP_SET_MODE_FILTER)
        return on_seccomp_mode(call, !(int)given[0] && !(int)given[1] && !given[2], given[2]);
    if (number == SYS_exit_group && recorder.needs_last_look)
        return on_exit_call(call);
    return on_other_syscall ? on_other_syscall(call) : JUMP_ON;
}

void watch_sandboxing(struct module *libc)
{
    static const struct hook hooks[] = {{"prctl", on_prctl, 0}, {"syscall", on_syscall, 0}};
    hook_functions(libc, hooks, COUNT(hooks));
}
