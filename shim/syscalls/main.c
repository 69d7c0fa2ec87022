/* The hooks of follow.h: they keep track of threads and processes, and leave calls to calls.c. */

#include <sys/socket.h>

#include "calls.h"

static u32 last_image;
static u64 ended_threads;

static void put_thread(enum section section, pid_t tid, u32 trouble)
{
    struct thread_record record = {tid, trouble, {}};
    read_comm(tid, record.comm);
    put(section, &record, sizeof record);
}

static void put_image(struct image *image)
{
    if (settings.by_image)
        put_sized(SECTION_IMAGES, &image->head, sizeof image->head, image->paths.bytes,
                  image->paths.size);
}

static struct image *new_image(struct task *task)
{
    struct image *image = allocate(NULL, sizeof *image);
    *image = (struct image){.head = {++last_image, task->pid, {}}, .threads = 1};
    if (settings.by_image)
        read_comm(task->tid, image->head.comm);
    return image;
}

static void leave_image(struct image *image)
{
    if (--image->threads)
        return;
    clear_layout(&image->layout);
    free(image->paths.bytes);
    free(image);
}

void on_born(struct task *task, struct task *parent)
{
    struct thread *t = task->data = allocate(NULL, sizeof *t);
    struct image *inherited = parent ? ((struct thread *)parent->data)->image : NULL;
    *t = (struct thread){.shares_rows = settings.by_thread && ended_threads >= MOST_PAST_THREADS};
    statistics.merged_threads += t->shares_rows;
    if (parent && parent->pid == task->pid) {
        t->image = inherited;
        t->image->threads++;
        return;
    }
    t->image = new_image(task);
    if (inherited) {
        append_bytes(&t->image->paths, inherited->paths.bytes, inherited->paths.size);
        copy_layout(&t->image->layout, &inherited->layout);
    }
    put_image(t->image);
}

bool on_entry(struct task *task)
{
    struct thread *t = task->data;
    struct role *role = role_of(task->call.what);
    if (role->path_kind == PATH_OF_PROGRAM) {
        t->next_program = allocate(t->next_program, MAX_PATH);
        if (!read_text(task, argument_of(task, role->paths[0]), t->next_program, MAX_PATH))
            t->next_program[0] = 0;
    }
    t->is_counted = !settings.is_chosen_only || role->is_chosen;
    if (t->is_counted)
        begin_call(task);
    return t->is_counted || (settings.walks_stacks && may_map_code(task));
}

void on_return(struct task *task, s64 result)
{
    struct thread *t = task->data;
    if (t->is_counted)
        end_call(task, result);
    if (may_map_code(task))
        note_mapped_code(task, &t->image->layout, result);
}

/* The execve itself is counted for the new program. */
void on_exec(struct task *task)
{
    struct thread *t = task->data;
    leave_image(t->image);
    t->image = new_image(task);
    char link[64], real[MAX_PATH] = {}, *given = t->next_program ?: "";
    sprintf(link, "/proc/%d/exe", task->tid);
    ssize_t length = readlink(link, real, sizeof real - 1);
    append_bytes(&t->image->paths, given, strlen(given) + 1);
    append_bytes(&t->image->paths, real, length > 0 ? length + 1 : 1);
    put_image(t->image);
}

void on_signal(struct task *task, int signal)
{
    (void)task, (void)signal;
}

void on_gone(struct task *task, bool is_let_go)
{
    struct thread *t = task->data;
    if (task->phase != OUTSIDE && t->is_counted)
        end_last_call(task, is_let_go);
    if (settings.by_thread && !t->shares_rows)
        put_thread(SECTION_THREADS, task->tid, 0);
    if (settings.by_image && task->tid == task->pid) { /* It may have renamed itself. */
        read_comm(task->tid, t->image->head.comm);
        put_image(t->image);
    }
    ended_threads++;
    leave_image(t->image);
    free(t->next_program);
    free(t);
}

void on_trouble(struct task *task, enum trouble trouble)
{
    put_thread(SECTION_TROUBLES, task->tid, trouble);
}

static void put_living(struct task *task)
{
    put_open_call(task);
    put_thread(SECTION_LIVING, task->pid, 0);
}

void on_request(char request)
{
    if (request != REQUEST_NEWS)
        for_each_task(put_living);
    send_answer(request == REQUEST_NEWS ? SECTION_COUNTS : SECTIONS);
    if (request == REQUEST_LAST)
        stand_down();
}

int main(int count, char **arguments)
{
    if (count != 4)
        return 2;
    read_settings();
    follow(arguments);
    send(CHANNEL_FD, "", 1, MSG_NOSIGNAL);
    serve_requests();
    return 0;
}
