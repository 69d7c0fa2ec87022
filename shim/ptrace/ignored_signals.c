/* Keeps signals that a program ignores from disturbing it.
 *
 * The kernel normally drops such a signal, such as SIGCHLD or SIGWINCH. For a traced thread it
 * doesn't, and the signal then ends a wait with EINTR or cuts a blocked write short. So the call is
 * restarted, with the rest of its timeout or its data. */

#include "parts.h"

#define TIMEOUT_ARGUMENT 3
#define NS_PER_MS 1000000

bool is_caught(struct task *task, int signal)
{
    return status_field(task->tid, "\nSigCgt:", 16) >> (signal - 1) & 1;
}

static bool is_ignored(struct task *task, int signal)
{
    if (signal == SIGCHLD || signal == SIGWINCH || signal == SIGURG || signal == SIGCONT)
        return !is_caught(task, signal);
    return status_field(task->tid, "\nSigIgn:", 16) >> (signal - 1) & 1;
}

static void begin_amendment(struct task *task, registers *r)
{
    task->amendment.is_active = true;
    task->amendment.written = 0;
    for (int at = 0; at < 6; at++)
        task->amendment.arguments[at] = *argument_in(r, at);
}

static void shorten_timeout(struct task *task, registers *r)
{
    int timeout_ms = *argument_in(r, TIMEOUT_ARGUMENT);
    if (timeout_ms <= 0)
        return;
    /* If the filter has let the call pass, its start is unknown, and it may wait for too long. */
    u64 now = now_ns(), began_ns = task->phase == INTERRUPTED ? task->call.began_ns : now;
    u64 *deadline = &task->amendment.deadline_ns;
    *deadline = *deadline ?: began_ns + (u64)timeout_ms * NS_PER_MS;
    begin_amendment(task, r);
    *argument_in(r, TIMEOUT_ARGUMENT) = *deadline > now ? (*deadline - now - 1) / NS_PER_MS + 1 : 0;
}

/* Call it when a thread is about to get a signal. */
void undo_interruption(struct task *task, int signal)
{
    registers r;
    if (!get_registers(task, &r) || number_in(&r) < 0)
        return;
    s64 nr = is_native(&r) ? number_in(&r) : -1, result = result_in(&r);
    /* These two have taken effect even if they fail with EINTR. */
    bool has_failed = result == -EINTR && nr != SYS_close && nr != SYS_connect;
    /* A write that is short for a reason of its own raises one of these two signals. */
    bool is_short = (nr == SYS_write || nr == SYS_sendto) && result > 0 &&
                    (u64)result < *argument_in(&r, 2) && signal != SIGPIPE && signal != SIGXFSZ;
    if (!(has_failed || is_short) || !is_ignored(task, signal))
        return;

    if (is_short) {
        begin_amendment(task, &r);
        task->amendment.written = result;
        *argument_in(&r, 1) += result;
        *argument_in(&r, 2) -= result;
    } else if (nr == SYS_epoll_wait || nr == SYS_epoll_pwait) {
        shorten_timeout(task, &r);
    }
    put_result(&r, task->call.result = -ERESTARTNOHAND);
    set_registers(task, &r);
}

/* Gives the program its own arguments back, and returns the result of the call as a whole. */
s64 end_amendment(struct task *task, s64 result)
{
    struct amendment *amendment = &task->amendment;
    if (result != -EINTR)
        amendment->deadline_ns = 0;
    registers r;
    if (!amendment->is_active || !get_registers(task, &r))
        return result;
    amendment->is_active = false;
    for (int at = 0; at < 6; at++)
        *argument_in(&r, at) = amendment->arguments[at];
    if (amendment->written)
        put_result(&r, amendment->written + (result > 0 ? result : 0));
    set_registers(task, &r);
    /* The hooks take the rest of a write for a call of its own, which must not look restartable. */
    return amendment->written && result < 0 ? 0 : result;
}

/* A handler is about to run, so the call would have ended here anyway. */
void cancel_amendment(struct task *task)
{
    end_amendment(task, 0);
}
