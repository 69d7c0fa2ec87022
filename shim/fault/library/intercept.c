/* Applies the rules to one call of a function that makes a system call. */
#include "shim.h"

#include <sys/socket.h>
#include <sys/uio.h>

#define MAX_COPIED_PARTS 32 /* A signal handler's stack may be small. */

struct interception {
    struct entry entry;
    system_function next;
    long *arguments;
    struct call call;
};

static inline long run(const struct interception *self)
{
    const long *a = self->arguments;
    if (self->entry.is_raw)
        return ((long (*)(long, ...))(void *)self->next)(self->entry.number, a[0], a[1], a[2],
                                                        a[3], a[4], a[5]);
    return self->next(a[0], a[1], a[2], a[3], a[4], a[5]);
}

/* Fills `copy` with the first call->size bytes of the vector, and returns its length. */
static int cut_vector(struct call *call, const struct iovec *parts, struct iovec *copy)
{
    int count = 0;
    size_t left = call->size;
    for (; left && count < MAX_COPIED_PARTS; parts++) {
        size_t size = parts->iov_len < left ? parts->iov_len : left;
        if (size)
            copy[count++] = (struct iovec){parts->iov_base, size};
        left -= size;
    }
    call->size -= left;
    return count;
}

/* The program's own vector is never written to: it may be read-only, or shared. */
__attribute__((noinline)) static long run_cut_vector(struct interception *self, bool is_message)
{
    struct iovec copy[MAX_COPIED_PARTS];
    long *arguments = self->arguments;
    if (!is_message) {
        arguments[2] = cut_vector(&self->call, (struct iovec *)arguments[1], copy);
        arguments[1] = (long)copy;
        return run(self);
    }
    struct msghdr *message = (struct msghdr *)arguments[1], shorter = *message;
    shorter.msg_iov = copy;
    shorter.msg_iovlen = cut_vector(&self->call, message->msg_iov, copy);
    arguments[1] = (long)&shorter;
    long result = run(self);
    if (self->call.function == F_RECVMSG && result >= 0) {
        message->msg_namelen = shorter.msg_namelen;
        message->msg_controllen = shorter.msg_controllen;
        message->msg_flags = shorter.msg_flags;
    }
    return result;
}

static long run_cut(struct interception *self, const struct shape *shape)
{
    if (shape->size)
        self->arguments[shape->size - 1] = self->call.size;
    long result = shape->size ? run(self) : run_cut_vector(self, shape->message);
    settle(&self->call, result);
    return result;
}

static long fail(struct interception *self, int error)
{
    /* Linux releases the descriptor even when close fails. */
    if (self->call.function == F_CLOSE && (int)run(self) < 0)
        return -1;
    complete_failure(self->entry.number, self->arguments, error);
    return self->entry.returns_error ? error : fail_with(error);
}

long intercept(struct entry entry, system_function next, void *caller, long *arguments)
{
    struct interception self;
    self.entry = entry, self.next = next, self.arguments = arguments;
    self.call = (struct call){entry.function, caller, .fd = -1, .traits = entry.traits,
                              .indirect = entry.indirect};
    const struct shape *shape = shape_of(entry.number);
    int error = 0;
    if (shape->use & FAULTED && watching(entry.function)) {
        describe_call(&self.call, entry.number, arguments + entry.extra_first);
        /* libc opens and closes these itself, unseen. */
        bool is_fleeting = entry.traits & LIBCS_OWN || entry.function == F_GETDENTS;
        if (is_fleeting)
            forget(self.call.fd);
        error = decide(&self.call);
        if (is_fleeting)
            forget(self.call.fd);
    }
    long result = error ? fail(&self, error) : self.call.cut ? run_cut(&self, shape) : run(&self);
    if (shape->use & NOTED && watching(F_BOOKKEEPING))
        note_result(entry.number, arguments, (int)result);
    if (shim.other_libcs && (int)result == -1)
        share_errno(caller);
    return result;
}

void copy_in_program(long to, long from, size_t size)
{
    while (size--)
        ((char *)to)[size] = ((const char *)from)[size];
}
