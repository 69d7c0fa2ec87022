/* Lets the rules look into the thread that has stopped: its memory, descriptors and stack. */
#include "supervisor.h"

#include <fcntl.h>
#include <sys/uio.h>

struct task *stopped;
struct supervised_process *process;
struct faulted_thread *current_thread;
struct faulted_process *current_process;

static struct { int theirs, ours; } borrowed = {-1, -1};

void attend_to(struct task *task)
{
    struct supervised_thread *thread = task->data;
    stopped = task;
    process = thread->process;
    current_process = &process->faulted;
    current_thread = process->is_go ? &process->all_goroutines : &thread->faulted;
}

pid_t thread_id(void) { return stopped->tid; }

const char *proc_folder(void)
{
    static char folder[32];
    sprintf(folder, "/proc/%d", stopped->tid);
    return folder;
}

/* A copy that was kept would keep a pipe open after the program has closed it. */
void close_borrowed(void)
{
    if (borrowed.ours >= 0)
        close(borrowed.ours);
    borrowed.theirs = borrowed.ours = -1;
}

/* Containers often forbid pidfd_getfd. A descriptor that only names the file then serves for files
 * and pipes, while sockets and terminals stay whole. */
int our_descriptor(int fd)
{
    if (fd == borrowed.theirs)
        return borrowed.ours;
    close_borrowed();
    borrowed.theirs = fd;
    if ((borrowed.ours = SYSTEM_CALL(pidfd_getfd, process->pidfd, fd, 0)) < 0) {
        char path[64];
        sprintf(path, "%s/fd/%d", proc_folder(), fd);
        borrowed.ours = open(path, O_PATH);
    }
    return borrowed.ours;
}

/* The rules hold no more than two views at a time. */
static void *next_buffer(void)
{
    static struct iovec buffers[4][IOV_MAX];
    static unsigned turn;
    return buffers[turn++ % COUNT(buffers)];
}

const void *view(long address, size_t size)
{
    void *copy = next_buffer();
    return address && read_memory(stopped, address, copy, size) == size ? copy : NULL;
}

const char *view_text(long address)
{
    char *copy = next_buffer();
    return read_text(stopped, address, copy, PATH_MAX) ? copy : NULL;
}

bool write_memory(uintptr_t address, const void *from, size_t size)
{
    struct iovec ours = {(void *)from, size}, theirs = {(void *)address, size};
    return process_vm_writev(stopped->tid, &ours, 1, &theirs, 1, 0) == (ssize_t)size;
}

void copy_in_program(long to, long from, size_t size)
{
    const void *copy = view(from, size);
    if (copy)
        write_memory(to, copy, size);
}

/* The text ends in a NUL, and lasts until the next call. */
char *read_whole(const char *name, size_t *size)
{
    static char *text;
    static size_t room;
    char path[64];
    sprintf(path, "%s/%s", proc_folder(), name);
    int fd = open(path, O_RDONLY);
    *size = 0;
    for (ssize_t got = 1; got > 0; *size += got > 0 ? got : 0) {
        if (room - *size < 4096)
            text = allocate(text, room = 2 * room + 16384);
        got = read(fd, text + *size, room - *size - 1);
    }
    close(fd);
    text[*size] = 0;
    return text;
}

void forget_mappings(struct supervised_process *process)
{
    while (process->mapping_count)
        free(process->mappings[--process->mapping_count].path);
    free(process->mappings);
    process->mappings = NULL;
}

static int owner_of(const char *path)
{
    const char *name = base_name(path);
    if (after(name, "ld-linux") || after(name, "ld-2."))
        return LOADER;
    if (after(name, "libc.so") || after(name, "libc-2.") || after(name, "libpthread"))
        return LIBC;
    return after(name, SHIM_NAME) ? SHIM : same(path, this_process.exe) ? EXECUTABLE : OTHER_CODE;
}

static void read_mappings(void)
{
    forget_mappings(process);
    process->layout.is_current = false;
    size_t size;
    char *rest = read_whole("maps", &size), rights[5];
    for (char *line; (line = strsep(&rest, "\n"));) {
        struct code_mapping mapping;
        int name_at = 0;
        sscanf(line, "%lx-%lx %4s %*s %*s %*s %n", &mapping.start, &mapping.end, rights, &name_at);
        if (!name_at || rights[2] != 'x')
            continue;
        mapping.path = strdup(line + name_at);
        mapping.owner = owner_of(mapping.path);
        process->has_shim |= mapping.owner == SHIM;
        process->mappings = allocate(process->mappings, ++process->mapping_count * sizeof mapping);
        process->mappings[process->mapping_count - 1] = mapping;
    }
}

/* The map is read again when an address is in no known code. */
const struct code_mapping *mapping_at(uintptr_t address)
{
    static const struct code_mapping unknown = {.path = ""};
    for (int tries = 0; tries < 2; tries++) {
        for (size_t index = 0; index < process->mapping_count; index++)
            if (process->mappings[index].start <= address && address < process->mappings[index].end)
                return &process->mappings[index];
        if (!tries)
            read_mappings();
    }
    return &unknown;
}

static uintptr_t address_of(const struct frame *frame)
{
    for (size_t index = 0; index < process->layout.range_count; index++) {
        const struct code_range *range = &process->layout.ranges[index];
        uintptr_t offset = frame->address - range->vaddr;
        if (range->module == frame->code && offset < range->end - range->start)
            return range->start + offset;
    }
    return frame->address;
}

/* A frame's address lies inside its instruction, so one more is a return address. */
void walk_program(struct walk *walk, void *caller, bool for_site)
{
    static struct stack stack;
    registers saved;
    walk->caller = (uintptr_t)caller;
    walk->for_site = for_site;
    walk->depth = 0;
    mapping_at(walk->caller);
    if (!get_registers(stopped, &saved))
        return;
    walk_stack(stopped, &saved, &process->layout, &stack);
    for (bool goes_on = add_frame(walk, walk->caller); goes_on && walk->depth < stack.depth;)
        goes_on = add_frame(walk, address_of(&stack.frames[walk->depth]) + 1);
}

const char *to_offset(uintptr_t *address)
{
    for (size_t index = 0; index < process->layout.range_count; index++) {
        const struct code_range *range = &process->layout.ranges[index];
        if (range->start <= *address && *address < range->end) {
            const char *path = mapping_at(*address)->path;
            *address += range->vaddr - range->start;
            return path;
        }
    }
    *address = 0;
    return "";
}

uint64_t site_of(enum function function, void *caller, unsigned traits)
{
    struct walk walk;
    walk_program(&walk, caller, true);
    return name_site(&walk, function << 8 | traits);
}

bool has_interrupting_handler(enum interruption interruption)
{
    for (int signal = 1; signal < NSIG; signal++)
        if (interrupts(signal, &process->actions[signal], interruption))
            return true;
    return false;
}
