/* Sends the calls that `--slower-than` lists. The work is done once a call has proved slow. */

BPF_RINGBUF_OUTPUT(slow_calls, 512);

static __always_inline void send_slow_call(struct thread *t, struct settings *set, u64 ns,
                                           u64 error, bool has_result)
{
    struct call *call = &t->state.call;
    struct role *role = role_of(call->what);
    if (!role)
        return;
    if (ns <= set->least_kept_ns[role->is_idle_wait & 1] && set->unread_slow_calls > SLOW_BACKLOG)
        return;
    add(set->unread_slow_calls, 1);

    void *task = bpf_get_current_task_btf();
    struct pt_regs *regs = registers_of(task);
    if (!BY_PATH)
        name_paths_late(call, error);
    if (!BY_FD)
        name_arguments_late(call, task, PROGRAM_LEAVE);
    bool has_stack = (STACKS || (role->path_kind == PATH_OF_PROGRAM && !error)) && !ONLY_FAILED;
    u64 stack = has_stack ? call->stack : stack_of(t);

    struct slow_call *slow = slow_calls.ringbuf_reserve(sizeof(struct slow_call));
    if (!slow) {
        add(set->unsent_slow_calls, 1);
        return;
    }
    slow->what = call->what | (has_result ? error : 0) << ERROR_SHIFT;
    slow->began_ns = call->began_ns;
    slow->ns = ns;
#pragma nounroll
    for (int at = 0; at < 6; at++)
        slow->arguments[at] = argument_of(regs, call->what, at + 1);
    slow->result = regs->REG_RESULT;
    slow->has_result = has_result;
    slow->stack = stack;
    slow->subjects[0] = call->paths[0] ?: call->descriptors[0];
    slow->subjects[1] = call->paths[0] ? call->paths[1] : call->descriptors[1];
    slow->image = t->process.image;
    slow->pid = t->pid;
    slow->tid = t->tid;
    bpf_get_current_comm(slow->comm, sizeof slow->comm);
    slow_calls.ringbuf_submit(slow, BPF_RB_NO_WAKEUP);
}
