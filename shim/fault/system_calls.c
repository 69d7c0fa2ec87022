/* Says what a system call does, from its number and its arguments. */
#include "rules.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define ATOMIC_FLAG 0x40 /* RWF_ATOMIC */
#define ARGUMENT(position) arguments[(position) - 1]

#define TRANSFER(id, ...) {FAULTED, id, UNLESS_RESTARTED, __VA_ARGS__}
#define FAILS(id, ...) {FAULTED, .function = id, __VA_ARGS__}
#define CHANGES_FDS(id, ...) {FAULTED | NOTED, .function = id, __VA_ARGS__}
#define WAITS(id) {FAULTED, .function = id, .interruption = BY_ANY_HANDLER}
#define BOOKKEEPING {NOTED, .function = F_BOOKKEEPING}

static const struct shape shapes[] = {
    [SYS_read] = TRANSFER(F_READ, .fd = 1, .size = 3),
    [SYS_pread64] = TRANSFER(F_PREAD, .fd = 1, .size = 3),
    [SYS_recvfrom] = TRANSFER(F_RECVFROM, .fd = 1, .size = 3, .message_flags = 4),
    [SYS_readv] = TRANSFER(F_READV, .fd = 1, .parts = 2),
    [SYS_preadv] = TRANSFER(F_PREADV, .fd = 1, .parts = 2),
    [SYS_preadv2] = TRANSFER(F_PREADV, .fd = 1, .parts = 2),
    [SYS_recvmsg] = TRANSFER(F_RECVMSG, .fd = 1, .message = 2, .message_flags = 3),
    [SYS_write] = TRANSFER(F_WRITE, .fd = 1, .size = 3),
    [SYS_pwrite64] = TRANSFER(F_PWRITE, .fd = 1, .size = 3),
    [SYS_sendto] = TRANSFER(F_SENDTO, .fd = 1, .size = 3, .message_flags = 4),
    [SYS_writev] = TRANSFER(F_WRITEV, .fd = 1, .parts = 2),
    [SYS_pwritev] = TRANSFER(F_PWRITEV, .fd = 1, .parts = 2),
    [SYS_pwritev2] = TRANSFER(F_PWRITEV, .fd = 1, .parts = 2),
    [SYS_sendmsg] = TRANSFER(F_SENDMSG, .fd = 1, .message = 2, .message_flags = 3),
    [SYS_sendfile] = TRANSFER(F_SENDFILE, .fd = 1, .source = 2, .size = 4),
    [SYS_splice] = TRANSFER(F_SPLICE, .fd = 3, .source = 1, .size = 5),
    [SYS_copy_file_range] = TRANSFER(F_COPY_FILE_RANGE, .fd = 3, .source = 1, .size = 5),

    [SYS_open] = CHANGES_FDS(F_OPEN, .path = 1, .open_flags = 2),
    [SYS_creat] = CHANGES_FDS(F_OPEN, .path = 1),
    [SYS_openat] = CHANGES_FDS(F_OPEN, .fd = 1, .path = 2, .open_flags = 3),
    [SYS_openat2] = CHANGES_FDS(F_OPEN, .fd = 1, .path = 2),
    [SYS_close] = CHANGES_FDS(F_CLOSE, .fd = 1),
    [SYS_accept] = CHANGES_FDS(F_ACCEPT, .fd = 1),
    [SYS_accept4] = CHANGES_FDS(F_ACCEPT, .fd = 1),
    [SYS_socket] = CHANGES_FDS(F_SOCKET),
    [SYS_socketpair] = CHANGES_FDS(F_SOCKET),
    [SYS_pipe] = CHANGES_FDS(F_PIPE),
    [SYS_pipe2] = CHANGES_FDS(F_PIPE),
    [SYS_dup] = CHANGES_FDS(F_DUP),
    [SYS_dup2] = CHANGES_FDS(F_DUP),
    [SYS_dup3] = CHANGES_FDS(F_DUP),

    [SYS_fsync] = FAILS(F_FSYNC, .fd = 1),
    [SYS_fdatasync] = FAILS(F_FSYNC, .fd = 1),
    [SYS_rename] = FAILS(F_RENAME, .path = 1, .new_path = 2),
    [SYS_renameat] = FAILS(F_RENAME, .fd = 1, .path = 2, .source = 3, .new_path = 4),
    [SYS_renameat2] = FAILS(F_RENAME, .fd = 1, .path = 2, .source = 3, .new_path = 4),
    [SYS_connect] = FAILS(F_CONNECT, .fd = 1),
    [SYS_bind] = FAILS(F_BIND, .fd = 1),
    [SYS_mmap] = FAILS(F_MMAP, .fd = 5),
    [SYS_ftruncate] = FAILS(F_FTRUNCATE, .fd = 1),
    [SYS_truncate] = FAILS(F_FTRUNCATE, .path = 1),
    [SYS_fallocate] = FAILS(F_FALLOCATE, .fd = 1),
    [SYS_stat] = FAILS(F_STAT, .path = 1),
    [SYS_lstat] = FAILS(F_STAT, .path = 1),
    [SYS_fstat] = FAILS(F_STAT, .fd = 1),
    [SYS_newfstatat] = FAILS(F_STAT, .fd = 1, .path = 2),
    [SYS_statx] = FAILS(F_STAT, .fd = 1, .path = 2),
    [SYS_lseek] = FAILS(F_LSEEK, .fd = 1),
    [SYS_unlink] = FAILS(F_UNLINK, .path = 1),
    [SYS_unlinkat] = FAILS(F_UNLINK, .fd = 1, .path = 2),
    [SYS_mkdir] = FAILS(F_MKDIR, .path = 1),
    [SYS_mkdirat] = FAILS(F_MKDIR, .fd = 1, .path = 2),
    [SYS_getdents] = FAILS(F_GETDENTS, .fd = 1),
    [SYS_getdents64] = FAILS(F_GETDENTS, .fd = 1),

    [SYS_wait4] = FAILS(F_WAITPID, .interruption = UNLESS_RESTARTED),
    [SYS_waitid] = FAILS(F_WAITPID, .interruption = UNLESS_RESTARTED),
    [SYS_poll] = WAITS(F_POLL),
    [SYS_ppoll] = WAITS(F_POLL),
    [SYS_select] = WAITS(F_POLL),
    [SYS_pselect6] = WAITS(F_POLL),
    [SYS_epoll_wait] = WAITS(F_EPOLL_WAIT),
    [SYS_epoll_pwait] = WAITS(F_EPOLL_WAIT),
    [SYS_nanosleep] = WAITS(F_NANOSLEEP),
    [SYS_clock_nanosleep] = WAITS(F_NANOSLEEP),

    [SYS_fcntl] = BOOKKEEPING,
    [SYS_ioctl] = BOOKKEEPING,
    [SYS_epoll_ctl] = BOOKKEEPING,
    [SYS_setsockopt] = BOOKKEEPING,
    [SYS_close_range] = BOOKKEEPING,
};

const struct shape *shape_of(long number)
{
    static const struct shape unknown;
    return (unsigned long)number < COUNT(shapes) ? &shapes[number] : &unknown;
}

static enum outcome flag_promise(int fd, int flags)
{
    if (flags & MSG_PEEK)
        return promise(fd), PEEKED;
    return flags & MSG_WAITALL ? WAITALL : flags & (MSG_OOB | MSG_ERRQUEUE) ? ANCILLARY : PASSED;
}

/* Returns 0 for a vector that the kernel will refuse, which leaves it whole. */
static size_t total_size(long address, size_t count)
{
    const struct iovec *parts = count <= IOV_MAX ? view(address, count * sizeof *parts) : NULL;
    size_t total = 0;
    for (size_t index = 0; parts && index < count; index++)
        if (__builtin_add_overflow(total, parts[index].iov_len, &total) || total > SSIZE_MAX)
            return 0;
    return total;
}

static void describe_transfer(struct call *call, const struct shape *shape, const long *arguments)
{
    if (shape->message_flags)
        call->whole = flag_promise(call->fd, ARGUMENT(shape->message_flags));
    if (likely(shape->size)) {
        call->size = ARGUMENT(shape->size);
    } else if (shape->parts) {
        call->size = total_size(ARGUMENT(shape->parts), (int)ARGUMENT(shape->parts + 1));
    } else {
        const struct msghdr *message = view(ARGUMENT(shape->message), sizeof *message);
        if (message && message->msg_controllen && call->whole == PASSED)
            call->whole = ANCILLARY;
        call->size = message ? total_size((long)message->msg_iov, message->msg_iovlen) : 0;
    }
}

static unsigned open_traits(int flags)
{
    return (flags & O_ACCMODE) != O_RDONLY || flags & O_CREAT ? FOR_WRITING : 0;
}

static bool is_no_time(long address)
{
    const long *time = view(address, 2 * sizeof *time);
    return time && !time[0] && !time[1];
}

/* Returns whether a hunt should leave the call alone. Either Linux has no way to fail it, or it
 * is a runtime's own, such as the mapping of a stack. */
static bool cannot_fail(long number, const long *arguments)
{
    switch (number) {
    case SYS_mmap: return ARGUMENT(4) & (MAP_FIXED | MAP_STACK);
    case SYS_lseek: return (int)ARGUMENT(3) == SEEK_SET || (int)ARGUMENT(3) == SEEK_CUR;
    case SYS_dup2: case SYS_dup3: return true;
    case SYS_wait4: return ARGUMENT(3) & WNOHANG;
    case SYS_waitid: return ARGUMENT(4) & WNOHANG;
    case SYS_poll: return !(int)ARGUMENT(3);
    case SYS_epoll_wait: case SYS_epoll_pwait: return !(int)ARGUMENT(4);
    case SYS_ppoll: return is_no_time(ARGUMENT(3));
    case SYS_select: case SYS_pselect6: return is_no_time(ARGUMENT(5));
    default: return false;
    }
}

/* Fills in all but the function and the caller. */
void describe_call(struct call *call, long number, const long *arguments)
{
    const struct shape *shape = shape_of(number);
    call->fd = shape->fd ? ARGUMENT(shape->fd) : shape->path ? AT_FDCWD : -1;
    call->source = shape->source ? ARGUMENT(shape->source) : AT_FDCWD;
    call->interruption = shape->interruption;
    if (shape->use && is_transfer(shape->function)) {
        describe_transfer(call, shape, arguments);
        if ((number == SYS_preadv2 || number == SYS_pwritev2) && ARGUMENT(6) & ATOMIC_FLAG)
            call->whole = DIRECT_IO;
        return;
    }
    if (shape->path)
        call->path = view_text(ARGUMENT(shape->path)) ?: "";
    if (shape->new_path)
        call->new_path = view_text(ARGUMENT(shape->new_path));
    if (shape->function == F_STAT && shape->fd && shape->path && !*call->path)
        call->path = NULL; /* With AT_EMPTY_PATH, this is fstat. */
    if (number == SYS_mmap && ARGUMENT(4) & MAP_ANONYMOUS)
        call->fd = -1;
    if (number == SYS_openat2) {
        const uint64_t *flags = view(ARGUMENT(3), sizeof *flags);
        call->traits |= flags ? open_traits(*flags) : 0;
    } else if (shape->function == F_OPEN) {
        call->traits |= open_traits(shape->open_flags ? ARGUMENT(shape->open_flags) : O_CREAT);
    }
    call->traits |= cannot_fail(number, arguments) ? CANNOT_FAIL : 0;
}

/* Returns whether this handler makes a waiting call fail with EINTR. A handler that runs only
 * once is one that ends the program, and libc's own two signals follow SIGSYS. */
bool interrupts(int signal, const struct kernel_action *action, enum interruption interruption)
{
    switch (signal) {
    case SIGSEGV: case SIGBUS: case SIGFPE: case SIGILL: case SIGTRAP: case SIGABRT: case SIGPIPE:
    case SIGXFSZ: case SIGSYS: case SIGSYS + 1: case SIGSYS + 2:
        return false; /* These come of what the thread does, not while it waits. */
    }
    return action->handler > (uintptr_t)SIG_IGN && !(action->flags & SA_RESETHAND) &&
           (interruption == BY_ANY_HANDLER || !(action->flags & SA_RESTART));
}

/* An interrupted sleep says how much of it is left. */
void complete_failure(long number, const long *arguments, int error)
{
    const long *times = number == SYS_nanosleep ? arguments : NULL;
    if (number == SYS_clock_nanosleep && !(ARGUMENT(2) & TIMER_ABSTIME))
        times = arguments + 2;
    if (error == EINTR && times && times[0] && times[1])
        copy_in_program(times[1], times[0], sizeof(struct timespec));
}

static int int_at(long address)
{
    const int *value = view(address, sizeof *value);
    return value ? *value : 0;
}

static void note_pair_at(long address, enum outcome whole)
{
    const int *fds = view(address, 2 * sizeof *fds);
    if (fds)
        note_pair(fds, whole);
}

/* Under edge-triggered epoll, a short transfer says "drained", and no further event comes. */
static void note_epoll_change(int operation, int fd, long event)
{
    if (operation != EPOLL_CTL_DEL && int_at(event) & EPOLLET)
        mark(fd, EDGE_TRIGGERED);
    else if (operation == EPOLL_CTL_ADD)
        note_epoll(fd);
}

/* Keeps the table of descriptors true after a call whose use is NOTED. */
void note_result(long number, const long *arguments, long result)
{
    int first = ARGUMENT(1), second = ARGUMENT(2);
    if (result < 0 && number != SYS_close)
        return;
    switch (number) {
    case SYS_close: return forget(first);
    case SYS_close_range: return forget_from(first);
    case SYS_socketpair: return note_pair_at(ARGUMENT(4), PASSED);
    case SYS_epoll_ctl: return note_epoll_change(second, ARGUMENT(3), ARGUMENT(4));
    case SYS_pipe: return note_pair_at(ARGUMENT(1), PIPE_WORD);
    case SYS_pipe2:
        return note_pair_at(ARGUMENT(1), second & O_DIRECT     ? DATAGRAM
                                         : second & O_NONBLOCK ? SELF_PIPE
                                                               : PIPE_WORD);
    case SYS_fcntl:
        if (second == F_DUPFD || second == F_DUPFD_CLOEXEC)
            forget(result);
        else if (second == F_SETFL)
            note_flags(first, ARGUMENT(3));
        else if (second == F_GETPIPE_SZ || second == F_SETPIPE_SZ)
            note_pipe_size(first);
        return;
    case SYS_ioctl:
        if (second == FIONREAD && int_at(ARGUMENT(3)) > 0)
            promise(first);
        return;
    case SYS_setsockopt:
        if (second == SOL_SOCKET && (int)ARGUMENT(3) == SO_RCVLOWAT && int_at(ARGUMENT(4)) > 1)
            mark(first, WAITALL);
        return;
    default: return forget(result); /* It is a new descriptor. */
    }
}
