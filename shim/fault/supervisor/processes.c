/* The hooks for threads, processes and programs: each gets its own dice, as under the shim. */
#include "supervisor.h"

#include <sys/auxv.h>

#define ENVIRONMENT_FIELD 48 /* env_start in /proc/PID/stat, counted from after the name */

static struct supervised_process *new_process(pid_t pid)
{
    struct supervised_process *made = calloc(1, sizeof *made) ?: (_exit(ENOMEM), NULL);
    made->faulted.pid = pid;
    made->pidfd = SYSTEM_CALL(pidfd_open, pid, 0);
    return made;
}

static void free_process(struct supervised_process *gone)
{
    forget_mappings(gone);
    clear_layout(&gone->layout);
    close(gone->pidfd);
    free(gone);
}

static void inherit(struct supervised_process *child, const struct supervised_process *parent)
{
    const struct faulted_process *from = &parent->faulted;
    struct faulted_process *to = &child->faulted;
    strcpy(to->exe, from->exe);
    to->descriptors_end = from->descriptors_end;
    to->marks_end = from->marks_end;
    memcpy(to->descriptors, from->descriptors, from->descriptors_end * sizeof *to->descriptors);
    memcpy(to->marks, from->marks, from->marks_end * sizeof *to->marks);
    memcpy(child->actions, parent->actions, sizeof child->actions);
    child->chosen = parent->chosen;
    child->is_go = parent->is_go;
    child->has_shim = parent->has_shim;
    child->inherited_lineage = parent->inherited_lineage;
    copy_layout(&child->layout, &parent->layout);
}

static void set_lineage(struct task *task, uint64_t lineage)
{
    attend_to(task);
    this_thread = (struct faulted_thread){.lineage = lineage};
    this_process.lineage = lineage;
}

void on_born(struct task *task, struct task *parent)
{
    struct supervised_thread *thread = task->data = allocate(NULL, sizeof *thread);
    *thread = (struct supervised_thread){0};
    if (parent)
        attend_to(parent);
    if (parent && parent->pid == task->pid) {
        thread->process = process;
        thread->faulted.lineage = process->is_go ? 0 : next_child();
    } else {
        thread->process = new_process(task->pid);
        if (parent)
            inherit(thread->process, process);
        set_lineage(task, parent ? next_child() : 1);
        add_pid(task->pid);
        if (state->totals.doomed)
            kill(task->pid, SIGKILL);
    }
    thread->process->threads++;
}

void on_gone(struct task *task, bool is_let_go)
{
    (void)is_let_go;
    struct supervised_thread *thread = task->data;
    if (!--thread->process->threads)
        free_process(thread->process);
    free(thread);
}

static uintptr_t auxiliary_value(uintptr_t type)
{
    size_t size;
    const uintptr_t *pairs = (const uintptr_t *)read_whole("auxv", &size);
    for (size_t index = 0; index + 1 < size / sizeof *pairs; index += 2)
        if (pairs[index] == type)
            return pairs[index + 1];
    return 0;
}

static uintptr_t environment_address(void)
{
    size_t size;
    const char *field = strrchr(read_whole("stat", &size), ')');
    for (int number = 0; field && number < ENVIRONMENT_FIELD; number++)
        field = strchr(field + 1, ' ');
    return field ? strtoull(field, NULL, 10) : 0;
}

/* Returns the lineage in the new program's environment. Takes the shim out of it where the loader
 * would complain, and says whether the shim will be loaded. */
static uint64_t examine_environment(enum linking linking, bool *loads_shim)
{
    uintptr_t address = environment_address();
    size_t size;
    char *environment = read_whole("environ", &size);
    uint64_t lineage = 0;
    *loads_shim = false;
    for (const char *entry = environment; entry < environment + size; entry += length(entry) + 1) {
        if (after(entry, LINEAGE_VARIABLE))
            lineage = strtoull(after(entry, LINEAGE_VARIABLE), NULL, 16);
        *loads_shim |= after(entry, PRELOAD_VARIABLE) && find_text(entry, shim_path);
    }
    if (*loads_shim && (state->totals.over || linking == WITH_MUSL || linking == OTHER_MACHINE)) {
        hide_shim(environment, size);
        write_memory(address, environment, size);
    }
    *loads_shim &= linking == WITH_GLIBC;
    return lineage;
}

static void count_what_needs_the_shim(void)
{
    /* No allocation can fail in Go, so a hunt misses nothing there. */
    bool is_hunt = state->plan.options & (SURVEY | FIND_OUTPUT);
    if (!(process->is_go && is_hunt) &&
        (watches_any(F_FOPEN, F_VALLOC) || watches_any(F_QSORT, F_MEMCPY)))
        count_blind_spot(SYSTEM_CALLS_ONLY);
}

void on_exec(struct task *task)
{
    struct supervised_thread *thread = task->data;
    attend_to(task);
    uint64_t own_lineage = next_child(), inherited = process->inherited_lineage;
    if (!--process->threads)
        free_process(process);
    *thread = (struct supervised_thread){.process = new_process(task->pid)};
    attend_to(task);
    process->threads = 1;

    char exe[64];
    sprintf(exe, "%s/exe", proc_folder());
    SYSTEM_CALL(readlinkat, 0, exe, this_process.exe, sizeof this_process.exe - 1);
    bool loads_shim;
    enum linking linking = linking_of(exe, &process->is_go);
    /* A lineage that is new was put there by the shim, which has announced this program. */
    uint64_t given = process->inherited_lineage = examine_environment(linking, &loads_shim);
    set_lineage(task, given && given != inherited ? given : own_lineage);
    if (state->totals.over)
        return;
    if (linking == OTHER_MACHINE) {
        if (this_process.lineage != given)
            announce(this_process.lineage, this_process.exe);
        return;
    }
    registers r;
    if (linking == WITH_MUSL && get_registers(task, &r)) {
        process->first_sp = SP_IN(&r);
        process->entry = auxiliary_value(AT_ENTRY);
    }
    const char *started_as = view_text(auxiliary_value(AT_EXECFN)) ?: this_process.exe;
    process->chosen = arrive(started_as, true);
    ADD(state->totals.supervised_images, 1);
    if (process->chosen && !loads_shim)
        count_what_needs_the_shim();
}

void on_trouble(struct task *task, enum trouble trouble)
{
    (void)task;
    if (trouble != FILTER_SHARED)
        count_blind_spot(trouble == RIGHTS_REFUSED || trouble == LET_GO_FOR_RIGHTS ? NO_RIGHTS
                                                                                 : NO_DEBUGGER);
}

void on_request(char request) { (void)request; }
