/* Gives a thread's registers the same meaning at every kind of stop.
 *
 * Before it stops a thread for a signal, this kernel forgets which call the thread has just made.
 * If it means to restart the call, it has also moved the thread back to the call's instruction.
 * So the call is worked out from the code, and restarts are begun and taken back by hand. */
#define _GNU_SOURCE
#include <elf.h>
#include <sys/uio.h>

#include "../instructions.h"
#include "parts.h"

#include <linux/ptrace.h>

#define GENERAL_BYTES offsetof(registers, first_argument)
#define MOST_CALLS_OF_HANDLER 64 /* One that makes more has probably left by longjmp. */

static size_t transfer(int request, struct task *task, long set, void *data, size_t size)
{
    struct iovec area = {data, size};
    return ptrace(request, task->tid, set, &area) ? 0 : area.iov_len;
}

static void set_number(struct task *task, int number)
{
    transfer(PTRACE_SETREGSET, task, NT_ARM_SYSTEM_CALL, &number, sizeof number);
}

static bool has_call_at(struct task *task, u64 address)
{
    u32 instruction = 0;
    read_memory(task, address, &instruction, sizeof instruction);
    return instruction == SYSCALL_INSTRUCTION;
}

/* A call that has returned counts as none, since its result has replaced its first argument. */
static void recall_call(struct task *task, registers *r)
{
    bool follows_handler = task->entries_to_watch && task->call.what == SYS_rt_sigreturn;
    if (r->x[8] > UINT16_MAX || r->x[8] == SYS_rt_sigreturn || follows_handler)
        return;
    bool was_made_here = task->call.pc == r->pc + 4 && task->call.sp == r->sp;
    if (task->is_sent_back || (was_made_here && has_call_at(task, r->pc))) {
        r->pc += 4;
        r->result = -ERESTARTSYS;
        r->number = r->x[8];
    }
}

bool get_registers(struct task *task, registers *to)
{
    size_t size = transfer(PTRACE_GETREGSET, task, NT_PRSTATUS, to, GENERAL_BYTES);
    if (!size || !transfer(PTRACE_GETREGSET, task, NT_ARM_SYSTEM_CALL, &to->number, sizeof(int)))
        return false;
    if (size < GENERAL_BYTES) {
        u32 r[16];
        memcpy(r, to, sizeof r);
        *to = (registers){{r[0], r[1], r[2]}, r[13], r[15], IS_32_BIT, .number = to->number,
                          .result = (s32)r[0]};
        return true;
    }
    u8 kind = PTRACE_SYSCALL_INFO_NONE;
    ptrace(PTRACE_GET_SYSCALL_INFO, task->tid, sizeof kind, &kind);
    to->result = to->first_argument = to->x[0];
    to->stop = kind == PTRACE_SYSCALL_INFO_EXIT ? AFTER_CALL : BEFORE_CALL;
    if (kind == PTRACE_SYSCALL_INFO_NONE && to->number < 0) {
        to->stop = IN_SIGNAL;
        recall_call(task, to);
    }
    return true;
}

/* It is only for a native thread. */
void set_registers(struct task *task, registers *from)
{
    registers r = *from;
    bool restarts = r.stop == IN_SIGNAL && r.number >= 0 && is_restart(-r.result);
    bool will_call = restarts || (r.stop == BEFORE_CALL && r.number >= 0);
    r.x[0] = will_call ? r.first_argument : (u64)r.result;
    r.pc -= restarts ? 4 : 0;
    transfer(PTRACE_SETREGSET, task, NT_PRSTATUS, &r, GENERAL_BYTES);
    if (r.stop == BEFORE_CALL)
        set_number(task, r.number);
    task->is_sent_back = restarts && (task->is_sent_back || r.result == -ERESTARTNOHAND);
    if (task->is_sent_back && !task->entries_to_watch)
        task->entries_to_watch = 1;
}

/* After a handler's return, the registers look as if the call before it had just ended. */
void watch_entry(struct task *task)
{
    task->is_sent_back = false;
    bool is_nested = task->entries_to_watch > MOST_CALLS_OF_HANDLER;
    if (task->call.what == SYS_rt_sigreturn)
        task->entries_to_watch = is_nested ? MOST_CALLS_OF_HANDLER : 1;
    else if (task->entries_to_watch)
        task->entries_to_watch--;
}

void watch_signal(struct task *task, int signal)
{
    registers r;
    bool is_nested = task->entries_to_watch > 1;
    if (!get_registers(task, &r))
        return;
    /* One handler may also follow another at once, with the same call still behind them. */
    bool is_near_call = task->entries_to_watch || r.number >= 0 || has_call_at(task, r.pc);
    if (!is_near_call || !is_caught(task, signal))
        return;
    if (task->is_sent_back) {
        r.result = -EINTR;
        set_registers(task, &r);
    }
    task->entries_to_watch = (1 + is_nested) * MOST_CALLS_OF_HANDLER;
}
