/* What the rules need of their host, for the shim: the program is the process that it runs in. */
#pragma once

extern __thread struct faulted_thread this_thread __attribute__((tls_model("initial-exec")));
extern struct faulted_process this_process;

#define KERNEL(...) (this_process.sandboxed ? -ENOSYS : SYSTEM_CALL(__VA_ARGS__))
#define PROC_FOLDER "/proc/self"

static inline int our_descriptor(int fd) { return fd; }
static inline const char *view_text(long address) { return (const char *)address; }
static inline const void *view(long address, size_t size)
{
    (void)size;
    return (const void *)address;
}

/* The first output orients the stream, and then allocates its buffer. The write itself may come
 * only at exit, where the stack says nothing. */
static inline bool prepares_stdout(enum function function)
{
    return function == F_MALLOC && stdout->_mode && !stdout->_IO_buf_base;
}

#include "sites.h"
