/* What the rules need of their host, for the supervisor: the program is the stopped thread. */
#pragma once

extern struct faulted_thread *current_thread;
extern struct faulted_process *current_process;
#define this_thread (*current_thread)
#define this_process (*current_process)

#define KERNEL SYSTEM_CALL
#define PROC_FOLDER proc_folder()

const char *proc_folder(void);
int our_descriptor(int fd);
const char *view_text(long address);
const void *view(long address, size_t size);
uint64_t site_of(enum function function, void *caller, unsigned traits);

static inline bool prepares_stdout(enum function function)
{
    (void)function;
    return false;
}
