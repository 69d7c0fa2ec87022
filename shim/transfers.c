/* The calls that move bytes: they can come out short, or fail. */
#include "shim.h"

#include <sys/socket.h>
#include <sys/uio.h>

#define MAX_COPIED_PARTS 32 /* a signal handler's stack may be small */
#define ATOMIC_FLAG 0x40    /* RWF_ATOMIC */

static enum outcome flag_promise(int fd, int flags)
{
    if (flags & MSG_PEEK)
        return promise(fd), PEEKED;
    return flags & MSG_WAITALL ? WAITALL : flags & (MSG_OOB | MSG_ERRQUEUE) ? ANCILLARY : PASSED;
}

/* `arguments` may use `size`, and `...` sets further fields of the call. */
#define TRANSFER(id, name, parameters, arguments, ...)                                   \
    WRAP(ssize_t, name, LIST parameters)                                                 \
    {                                                                                    \
        if (!watching(id))                                                               \
            return NEXT(name) arguments;                                                 \
        struct call call = {id, CALLER, .fd = fd, .size = size, __VA_ARGS__};            \
        int error = decide(&call);                                                       \
        if (error)                                                                       \
            return fail_with(error);                                                     \
        size = call.size;                                                                \
        ssize_t result = NEXT(name) arguments;                                           \
        if (call.cut)                                                                    \
            settle(&call, result);                                                       \
        return result;                                                                   \
    }
#define FLAGS .whole = flag_promise(fd, flags)
/* An overflow must still be caught: the check sees what was asked for. */
extern void __chk_fail(void) __attribute__((noreturn));
#define FITS .traits = size > room ? (__chk_fail(), 0) : 0

#define BUFFER int fd, void *data, size_t size
TRANSFER(F_READ, read, (BUFFER), (fd, data, size))
TRANSFER(F_READ, __read_chk, (BUFFER, size_t room), (fd, data, size, room), FITS)
TRANSFER(F_PREAD, pread, (BUFFER, off_t at), (fd, data, size, at))
TRANSFER(F_PREAD, pread64, (BUFFER, off_t at), (fd, data, size, at))
TRANSFER(F_PREAD, __pread_chk, (BUFFER, off_t at, size_t room), (fd, data, size, at, room), FITS)
TRANSFER(F_PREAD, __pread64_chk, (BUFFER, off_t at, size_t room), (fd, data, size, at, room), FITS)
TRANSFER(F_RECV, recv, (BUFFER, int flags), (fd, data, size, flags), FLAGS)
TRANSFER(F_RECV, __recv_chk, (BUFFER, size_t room, int flags), (fd, data, size, room, flags),
         FLAGS, FITS)
TRANSFER(F_RECVFROM, recvfrom, (BUFFER, int flags, void *peer, socklen_t *peer_size),
         (fd, data, size, flags, peer, peer_size), FLAGS)
TRANSFER(F_RECVFROM, __recvfrom_chk,
         (BUFFER, size_t room, int flags, void *peer, socklen_t *peer_size),
         (fd, data, size, room, flags, peer, peer_size), FLAGS, FITS)
TRANSFER(F_WRITE, write, (BUFFER), (fd, data, size))
TRANSFER(F_PWRITE, pwrite, (BUFFER, off_t at), (fd, data, size, at))
TRANSFER(F_PWRITE, pwrite64, (BUFFER, off_t at), (fd, data, size, at))
TRANSFER(F_SEND, send, (BUFFER, int flags), (fd, data, size, flags), FLAGS)
TRANSFER(F_SENDTO, sendto, (BUFFER, int flags, void *peer, socklen_t peer_size),
         (fd, data, size, flags, peer, peer_size), FLAGS)

#define SENDFILE(name)                                                   \
    TRANSFER(F_SENDFILE, name, (int fd, int in, off_t *at, size_t size), \
             (fd, in, at, size), .source = in)
SENDFILE(sendfile)
SENDFILE(sendfile64)
#define COPY(id, name)                                                                          \
    TRANSFER(id, name, (int in, off_t *from, int fd, off_t *to, size_t size, unsigned flags), \
             (in, from, fd, to, size, flags), .source = in)
COPY(F_SPLICE, splice)
COPY(F_COPY_FILE_RANGE, copy_file_range)

/* Returns 0 for a vector that the kernel will refuse, which leaves it whole. */
static size_t total_size(const struct iovec *parts, size_t count)
{
    size_t total = 0;
    for (size_t index = 0; parts && count <= IOV_MAX && index < count; index++)
        if (__builtin_add_overflow(total, parts[index].iov_len, &total) || total > SSIZE_MAX)
            return 0;
    return total;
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

#define VECTOR(id, name, parameters, arguments, ...)                                      \
    WRAP(ssize_t, name, LIST parameters)                                                  \
    {                                                                                     \
        if (!watching(id))                                                                \
            return NEXT(name) arguments;                                                  \
        struct call call = {id, CALLER, .fd = fd, .size = total_size(parts, count),       \
                            __VA_ARGS__};                                                 \
        int error = decide(&call);                                                        \
        if (error || !call.cut)                                                           \
            return error ? fail_with(error) : NEXT(name) arguments;                       \
        struct iovec copy[MAX_COPIED_PARTS];                                              \
        count = cut_vector(&call, parts, copy);                                           \
        parts = copy;                                                                     \
        ssize_t result = NEXT(name) arguments;                                            \
        settle(&call, result);                                                            \
        return result;                                                                    \
    }
#define PARTS int fd, const struct iovec *parts, int count
#define AT_OFFSET(id, name) VECTOR(id, name, (PARTS, off_t at), (fd, parts, count, at))
#define WITH_FLAGS(id, name)                                                        \
    VECTOR(id, name, (PARTS, off_t at, int flags), (fd, parts, count, at, flags), \
           .whole = flags & ATOMIC_FLAG ? DIRECT_IO : PASSED)
VECTOR(F_READV, readv, (PARTS), (fd, parts, count))
VECTOR(F_WRITEV, writev, (PARTS), (fd, parts, count))
AT_OFFSET(F_PREADV, preadv)
AT_OFFSET(F_PREADV, preadv64)
AT_OFFSET(F_PWRITEV, pwritev)
AT_OFFSET(F_PWRITEV, pwritev64)
WITH_FLAGS(F_PREADV, preadv2)
WITH_FLAGS(F_PREADV, preadv64v2)
WITH_FLAGS(F_PWRITEV, pwritev2)
WITH_FLAGS(F_PWRITEV, pwritev64v2)

static ssize_t pass_message(enum function function, void *caller, int fd, struct msghdr *message,
                            int flags, ssize_t (*next)(int, struct msghdr *, int))
{
    struct call call = {function, caller, .fd = fd, FLAGS};
    call.size = total_size(message->msg_iov, message->msg_iovlen);
    if (message->msg_controllen && call.whole == PASSED)
        call.whole = ANCILLARY;
    int error = decide(&call);
    if (error || !call.cut)
        return error ? fail_with(error) : next(fd, message, flags);

    struct iovec copy[MAX_COPIED_PARTS];
    struct msghdr shorter = *message;
    shorter.msg_iov = copy;
    shorter.msg_iovlen = cut_vector(&call, message->msg_iov, copy);
    ssize_t result = next(fd, &shorter, flags);
    if (function == F_RECVMSG && result >= 0) {
        message->msg_namelen = shorter.msg_namelen;
        message->msg_controllen = shorter.msg_controllen;
        message->msg_flags = shorter.msg_flags;
    }
    settle(&call, result);
    return result;
}

#define MESSAGE(id, name)                                                    \
    WRAP(ssize_t, name, int fd, struct msghdr *message, int flags)           \
    {                                                                        \
        if (!watching(id) || !message)                                       \
            return NEXT(name)(fd, message, flags);                           \
        return pass_message(id, CALLER, fd, message, flags, NEXT(name));     \
    }
MESSAGE(F_RECVMSG, recvmsg)
MESSAGE(F_SENDMSG, sendmsg)
