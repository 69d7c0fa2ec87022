/* Counts and times each call. */

#include <fcntl.h>
#include <sys/syscall.h>

#include "calls.h"

#define MAX_ERRNO 4095
#define NO_LIMIT UINT64_MAX
#define NO_TRANSFER (-1)
#define QUICK_NS 50000
#define MOST_UNREAD_SLOW_CALLS 16384

#define TABLE(section, row) \
    {.rows = &sections[section], .key_size = sizeof((row){}).key, .row_size = sizeof(row)}

static struct table counts = TABLE(SECTION_COUNTS, struct count_row);
static struct table traffic = TABLE(SECTION_TRAFFIC, struct traffic_row);
static struct table paths = TABLE(SECTION_PATHS, struct path_row);
static struct table stacks = {.rows = &(struct buffer){}, .key_size = 8, .row_size = 8};

static u32 image_number(struct thread *t)
{
    return settings.by_image ? t->image->head.number : 0;
}

static u64 outcome(u64 what, u64 error, u64 ns)
{
    u64 shift = ns < 8 ? 0 : 61 - __builtin_clzll(ns);
    u64 bar = settings.has_histograms ? 4 * shift + (ns >> shift) : 0; /* as `bar_of` in bpf/ */
    u64 is_slow = settings.lists_slow && ns >= settings.slower_than_ns;
    return what | error << ERROR_SHIFT | is_slow << SLOW_SHIFT | bar << BAR_SHIFT;
}

static u64 age_of_call(struct task *task)
{
    return settings.is_timed ? now_ns() - task->call.began_ns : 0;
}

/* Returns the stack's key, or 0 if the table is full. */
static u64 record_stack(struct task *task)
{
    static struct stack stack;
    struct thread *t = task->data;
    if (!t->image->paths.size) /* The command's own execve is made by bpfsee's code. */
        return 0;
    walk_stack(task, &t->at_entry, &t->image->layout, &stack);
    statistics.unguided_stacks += stack.lacks_layout;
    size_t size = stack.depth * sizeof *stack.frames, before = stacks.row_count;
    struct stack_head head = {hash_bytes(1, stack.frames, size) | KEY_MARK, stack.is_whole};
    if (!find_row(&stacks, &head.key, settings.max_stacks)) {
        statistics.unstored_stacks++;
        return 0;
    }
    if (stacks.row_count > before)
        put_sized(SECTION_STACKS, &head, sizeof head, stack.frames, size);
    return head.key;
}

static bool has_flag(struct task *task, struct role *role)
{
    return role->flags_argument && argument_of(task, role->flags_argument) & role->flag;
}

static u64 name_argument(struct task *task, int number)
{
    int fd = number ? (int)argument_of(task, number) : -1;
    return fd >= 0 ? name_descriptor(task, fd) : 0;
}

static void name_descriptors(struct task *task, struct role *role)
{
    struct thread *t = task->data;
    if (role->kind != (has_flag(task, role) ? KIND_UNLESS_FLAG : KIND_IF_FLAG)) {
        t->descriptors[0] = name_argument(task, role->descriptor);
        t->descriptors[1] = name_argument(task, role->destination);
    }
}

static void name_paths(struct task *task, struct role *role)
{
    struct thread *t = task->data;
    for (int which = 0; which < 2; which++)
        t->paths[which] = t->paths[which] ?: name_path(task, role, which);
}

void begin_call(struct task *task)
{
    struct thread *t = task->data;
    struct role *role = role_of(task->call.what);
    u64 began_ns = now_ns();
    t->stack = t->descriptors[0] = t->descriptors[1] = t->paths[0] = t->paths[1] = 0;
    if (settings.walks_stacks)
        get_registers(task, &t->at_entry);
    bool is_exec = role->path_kind == PATH_OF_PROGRAM;
    bool may_be_slow = settings.lists_slow && !settings.only_failed;
    bool walks_now = settings.has_stacks || (may_be_slow && is_exec);
    if (walks_now && !settings.only_failed)
        t->stack = record_stack(task);
    if (settings.by_fd || (settings.lists_slow && role->kind == KIND_CLOSES))
        name_descriptors(task, role);
    if (!settings.only_failed &&
        (settings.by_path || (may_be_slow && role->path_kind >= PATH_OF_PROGRAM)))
        name_paths(task, role);
    t->waited_ns = waited_so_far_ns();
    statistics.hook_ns += now_ns() - began_ns;
}

static void count_traffic(struct thread *t, u64 subject, u64 ns, bool reads, bool writes, u64 bytes)
{
    struct traffic_key key = {image_number(t), 0, subject};
    struct traffic_row *row = find_row(&traffic, &key, settings.max_rows);
    key.subject = OTHER_SUBJECTS;
    row = row ?: find_row(&traffic, &key, NO_LIMIT);
    struct traffic *sums = &row->traffic;
    sums->calls++;
    sums->ns += ns;
    sums->max_ns = ns > sums->max_ns ? ns : sums->max_ns;
    sums->reads += reads;
    sums->writes += writes;
    sums->read_bytes += reads ? bytes : 0;
    sums->written_bytes += writes ? bytes : 0;
}

static void count_path(struct thread *t, u64 what, u64 subject)
{
    struct path_key key = {image_number(t), 0, what, subject};
    struct path_row *row = find_row(&paths, &key, settings.max_rows);
    key.subject = OTHER_SUBJECTS;
    row = row ?: find_row(&paths, &key, NO_LIMIT);
    row->calls++;
}

static void count_call(struct task *task, u64 error, u64 ns, s64 bytes)
{
    struct thread *t = task->data;
    u32 tid = settings.by_thread && !t->shares_rows ? task->tid : 0;
    struct row_key key = {image_number(t), tid, outcome(task->call.what, error, ns), t->stack};
    key.stack *= settings.has_stacks;
    struct count_row *row = find_row(&counts, &key, settings.max_rows);
    if (!row) {
        statistics.unsplit_calls += key.tid || key.stack;
        key.tid = key.stack = 0;
        row = find_row(&counts, &key, NO_LIMIT);
    }
    statistics.calls++;
    row->total.calls++;
    row->total.ns += ns;
    row->total.max_ns = ns > row->total.max_ns ? ns : row->total.max_ns;

    u8 kind = bytes == NO_TRANSFER ? KIND_USES : role_of(task->call.what)->kind;
    bool reads = kind == KIND_READS || kind == KIND_READS_MANY;
    bool writes = kind == KIND_WRITES || kind == KIND_WRITES_MANY;
    if (settings.by_fd && t->descriptors[0])
        count_traffic(t, t->descriptors[0], ns, reads, writes, bytes);
    if (settings.by_fd && t->descriptors[1]) /* a copy's destination */
        count_traffic(t, t->descriptors[1], ns, false, reads, bytes);
    for (int which = 0; which < 2 && settings.by_path; which++)
        if (t->paths[which] && !(which && t->paths[0] == t->paths[1]))
            count_path(t, task->call.what | error << ERROR_SHIFT, t->paths[which]);
}

/* Names what the call has opened or connected, and returns the bytes that it moved. */
static s64 name_result(struct task *task, struct role *role, s64 result)
{
    struct thread *t = task->data;
    if (role->kind == KIND_ADDRESSES)
        name_descriptors(task, role);
    else if (role->kind == KIND_OPENS && result >= 0)
        t->descriptors[0] = name_descriptor(task, result);
    if (result < 0 || has_flag(task, role)) /* A peek moves nothing. */
        return NO_TRANSFER;
    if (role->kind != KIND_READS_MANY && role->kind != KIND_WRITES_MANY)
        return result;
    /* A `struct mmsghdr` has eight words, and the last is its length. */
    u64 word = pointer_size_of(task->call.what), messages = argument_of(task, 2), bytes = 0;
    for (s64 at = 0; at < result; at++) {
        u32 length = 0;
        read_memory(task, messages + (8 * at + 7) * word, &length, sizeof length);
        bytes += length;
    }
    return bytes;
}

/* `result` is NULL if the call has none. */
static void send_if_slow(struct task *task, u64 error, u64 ns, s64 *result)
{
    struct thread *t = task->data;
    struct role *role = role_of(task->call.what);
    size_t unread = sections[SECTION_SLOW_CALLS].size / sizeof(struct slow_call);
    if (!settings.lists_slow || ns < settings.slower_than_ns ||
        (unread > SLOW_BACKLOG && ns <= settings.least_kept_ns[role->is_idle_wait]))
        return;
    if (unread >= MOST_UNREAD_SLOW_CALLS) {
        statistics.unsent_slow_calls++;
        return;
    }
    if (error || role->path_kind != PATH_OF_PROGRAM) { /* Otherwise another program runs by now. */
        name_paths(task, role);
        if (!t->descriptors[0])
            name_descriptors(task, role);
        t->stack = t->stack ?: record_stack(task);
    }
    struct slow_call slow = {
        .what = task->call.what | error << ERROR_SHIFT,
        .began_ns = task->call.began_ns,
        .ns = ns,
        .result = result ? *result : 0,
        .has_result = !!result,
        .stack = t->stack,
        .image = t->image->head.number,
        .pid = task->pid,
        .tid = task->tid,
    };
    for (int at = 0; at < 6; at++)
        slow.arguments[at] = argument_of(task, at + 1);
    memcpy(slow.subjects, t->paths[0] ? t->paths : t->descriptors, sizeof slow.subjects);
    read_comm(task->tid, (char *)slow.comm);
    put(SECTION_SLOW_CALLS, &slow, sizeof slow);
}

void end_call(struct task *task, s64 result)
{
    struct thread *t = task->data;
    struct role *role = role_of(task->call.what);
    bool is_exact;
    u64 ended_ns = time_of_stop(&is_exact), began_ns = task->call.began_ns;
    u64 ns = ended_ns > began_ns ? ended_ns - began_ns : 0;
    statistics.short_timed_calls += !is_exact && ns && settings.is_timed;
    ended_ns = now_ns();
    ns = ns ?: ended_ns - began_ns; /* It began after any wait for bpfsee. */
    u64 waited_ns = waited_so_far_ns() - t->waited_ns;
    if (role->is_fork && waited_ns < ns) /* A vfork lasts while its child waits for bpfsee. */
        ns -= waited_ns;
    if (ns < QUICK_NS) {
        statistics.quick_calls++;
        statistics.quick_ns += ns;
    }
    ns *= settings.is_timed;
    bool has_result = result != WILL_RESTART;
    u64 error =
        result < 0 && result >= -MAX_ERRNO && has_result && !role->is_sigreturn ? -result : 0;
    if (settings.only_failed && !error)
        return;
    if (settings.only_failed) {
        name_paths(task, role);
        t->stack = settings.has_stacks ? record_stack(task) : 0;
    }
    s64 bytes = settings.by_fd ? name_result(task, role, result) : NO_TRANSFER;
    send_if_slow(task, error, ns, has_result ? &result : NULL);
    count_call(task, error, ns, bytes);
    statistics.hook_ns += now_ns() - ended_ns;
}

/* The thread has ended or been let go, in a call whose return won't be seen. */
void end_last_call(struct task *task, bool is_let_go)
{
    if (settings.only_failed)
        return;
    s64 nr = native_number(task->call.what);
    bool is_blocked = !is_let_go && nr != SYS_exit && nr != SYS_exit_group;
    u64 ns = age_of_call(task);
    send_if_slow(task, 0, ns, NULL);
    count_call(task, is_blocked ? BLOCKED : 0, ns, NO_TRANSFER);
}

void put_open_call(struct task *task)
{
    struct thread *t = task->data;
    if (task->phase == OUTSIDE || !t->is_counted || settings.only_failed)
        return;
    u64 ns = age_of_call(task);
    struct role *role = role_of(task->call.what);
    if (!t->descriptors[0] && role->kind != KIND_CLOSES)
        name_descriptors(task, role);
    if (settings.walks_stacks && !t->stack)
        t->stack = record_stack(task);
    struct open_call call = {
        outcome(task->call.what, BLOCKED, ns), t->stack, ns, {t->descriptors[0], t->descriptors[1]},
        image_number(t), task->pid, task->tid, 0,
    };
    put(SECTION_OPEN_CALLS, &call, sizeof call);
}
