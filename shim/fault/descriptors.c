/* Knows where Linux promises whole transfers.
 *
 * A descriptor is examined once, so an unfaulted call costs no system call. It can be replaced
 * behind libc's back, so its inode is checked again before each cut. */
#include "rules.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#define descriptors (this_process.descriptors)
#define descriptors_end (this_process.descriptors_end)
#define marks (this_process.marks)
#define marks_end (this_process.marks_end)

static const unsigned long pseudo_file_systems[] = {
    PROC_SUPER_MAGIC, SYSFS_MAGIC, CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, DEBUGFS_MAGIC,
    TRACEFS_MAGIC, SECURITYFS_MAGIC, SELINUX_MAGIC, SMACK_MAGIC, EFIVARFS_MAGIC, BINFMTFS_MAGIC,
    RDTGROUP_SUPER_MAGIC, 0x62656570 /* configfs */, 0x19800202 /* mqueue */,
};

static bool in_table(int fd) { return (unsigned)fd < MAX_FDS; }

static bool only_binds_pipe_reads(enum outcome whole)
{
    return whole == PASSED || whole == PIPE_WORD || whole == SELF_PIPE;
}

static void raise_to(int *end, int value)
{
    for (int old; (old = *end) < value && !SWAP(*end, old, value);)
        ;
}

/* The child of vfork has the parent's table, but its own descriptors. */
static bool in_vfork_child(void)
{
    return this_thread.vforked && (this_thread.vforked = KERNEL(getpid, 0) != this_process.pid);
}

static uint32_t inode_of(int fd, struct stat *status)
{
    return OWN(OWN_FSTAT, ON_DESCRIPTOR(fstat, fd, status)) < 0
               ? 0
               : mix(status->st_dev, status->st_ino) | 1;
}

static int socket_option(int fd, int name)
{
    int value = 0;
    socklen_t size = sizeof value;
    OWN(OWN_GETSOCKOPT, ON_DESCRIPTOR(getsockopt, fd, SOL_SOCKET, name, &value, &size));
    return value;
}

static long flags_of(int fd) { return OWN(OWN_FCNTL, ON_DESCRIPTOR(fcntl, fd, F_GETFL)); }
static bool is_direct(int fd) { return flags_of(fd) & O_DIRECT; }
bool may_block(int fd) { return !(flags_of(fd) & O_NONBLOCK); }

static enum outcome file_promise(int fd)
{
    struct statfs system = {0};
    OWN(OWN_FSTATFS, ON_DESCRIPTOR(fstatfs, fd, &system));
    if (system.f_type == ANON_INODE_FS_MAGIC)
        return EVENT_FD;
    for (size_t index = 0; index < COUNT(pseudo_file_systems); index++)
        if ((unsigned long)system.f_type == pseudo_file_systems[index])
            return PSEUDO_FILE;
    return is_direct(fd) ? DIRECT_IO : PASSED;
}

static enum outcome promise_of(int fd, mode_t mode)
{
    char settings[64];
    if (S_ISREG(mode) || S_ISBLK(mode))
        return file_promise(fd);
    if (S_ISFIFO(mode))
        return is_direct(fd) ? DATAGRAM : PASSED;
    if (S_ISCHR(mode))
        return OWN(OWN_IOCTL, ON_DESCRIPTOR(ioctl, fd, TCGETS, settings)) ? DEVICE : TERMINAL;
    if (!S_ISSOCK(mode))
        return S_ISDIR(mode) ? UNKNOWN_FD : EVENT_FD;
    bool stream = socket_option(fd, SO_TYPE) == SOCK_STREAM;
    return stream && socket_option(fd, SO_PROTOCOL) != IPPROTO_SCTP ? PASSED : DATAGRAM;
}

__attribute__((noinline)) static struct fd_facts examine(int fd)
{
    if (this_process.sandboxed && in_table(fd) && descriptors[fd].known)
        return descriptors[fd];
    struct stat status = {0};
    struct fd_facts found = {.inode = in_table(fd) ? inode_of(fd, &status) : 0};
    if (!found.inode)
        return (struct fd_facts){.whole = UNKNOWN_FD};
    struct fd_facts *cached = &descriptors[fd];
    if (cached->known && cached->inode == found.inode)
        return *cached;

    mode_t mode = status.st_mode;
    found.known = true;
    found.promised = cached->promised;
    found.measured = cached->measured;
    found.in_epoll = cached->in_epoll;
    found.whole = promise_of(fd, mode);
    found.traits = S_ISFIFO(mode) ? ON_PIPE : S_ISSOCK(mode) ? ON_SOCKET : 0;
    if (S_ISREG(mode) && found.whole != EVENT_FD)
        found.traits = ON_FILE;
    for (int index = 0; index < marks_end && found.traits != ON_FILE; index++)
        if (marks[index].inode == found.inode && only_binds_pipe_reads(found.whole) &&
            marks[index].whole != PASSED && (marks[index].whole != PIPE_WORD || !found.whole))
            found.whole = marks[index].whole;
    raise_to(&descriptors_end, fd + 1);
    if (!in_vfork_child())
        *cached = found;
    return found;
}

static struct fd_facts describe(int fd)
{
    return likely(in_table(fd) && descriptors[fd].known) ? descriptors[fd] : examine(fd);
}

/* No more can come, so a short read would mean that all has been read. libuv relies on it. */
static bool has_hung_up(int fd)
{
    struct pollfd asked = {.fd = our_descriptor(fd)};
    return OWN(OWN_POLL, POLL_AT_ONCE(&asked)) == 1 && asked.revents & POLLHUP;
}

static enum outcome promise_to(int fd, const struct call *call, bool recheck)
{
    struct fd_facts descriptor = recheck ? examine(fd) : describe(fd);
    bool reads = is_read(call->function), writes = !reads && !is_copy(call->function);
    if (descriptor.whole == TERMINAL) /* a read gives a line, but a signal can cut a write */
        return reads ? TERMINAL : PASSED;
    if (!only_binds_pipe_reads(descriptor.whole))
        return descriptor.whole;
    if (!writes && descriptor.promised)
        return descriptors[fd].promised = false, PEEKED;
    if (reads && recheck && descriptor.in_epoll && has_hung_up(fd))
        return HUNG_UP;
    if (!(descriptor.traits & ON_PIPE) || state->plan.options & SMALL_PIPE_WRITES)
        return PASSED;
    if (writes && descriptor.measured) { /* A write that has room never waits to be cut. */
        descriptors[fd].measured = false;
        if ((long)call->size <= OWN(OWN_FCNTL, ON_DESCRIPTOR(fcntl, fd, F_GETPIPE_SZ)))
            return PIPE_SIZE;
    }
    if (writes && call->size <= PIPE_BUF)
        return ATOMIC_WRITE;
    /* What a program writes to itself atomically arrives whole: a child's errno, a thread's
     * pointer, or a signal handler's record for the event loop. */
    bool word = call->size == sizeof(int) || call->size == sizeof(void *);
    return reads && (word || descriptor.whole == SELF_PIPE) ? descriptor.whole : PASSED;
}

enum outcome reason_to_stay_whole(const struct call *call, bool recheck)
{
    if (call->size < 2)
        return ONE_BYTE;
    if (state->plan.options & ALL_FDS)
        return PASSED;
    enum outcome whole = call->whole ?: promise_to(call->fd, call, recheck);
    return whole || !is_copy(call->function) ? whole : promise_to(call->source, call, recheck);
}

unsigned traits_of(int fd) { return describe(fd).traits | (fd == 2 ? ON_STDERR : 0); }

__attribute__((noinline)) static bool match_path(int fd)
{
    char path[PATH_MAX];
    locate(fd, NULL, path, sizeof path);
    bool aimed_at = *path == '/' && matches(state->plan.paths, path);
    if (in_table(fd) && *path && !in_vfork_child())
        descriptors[fd].path = aimed_at ? AIMED_AT : NOT_AIMED_AT;
    return aimed_at;
}

bool fd_is_aimed_at(int fd)
{
    if (in_table(fd) && descriptors[fd].path != UNMATCHED)
        return descriptors[fd].path == AIMED_AT;
    return fd >= 0 && match_path(fd);
}

void forget(int fd)
{
    if (in_table(fd))
        descriptors[fd] = (struct fd_facts){0};
}

void forget_from(unsigned first)
{
    for (unsigned fd = first; fd < (unsigned)descriptors_end; fd++)
        forget(fd);
}

void promise(int fd)
{
    if (in_table(fd))
        descriptors[fd].promised = true;
}

static bool may_shorten(void) { return watches_any(F_READ, F_COPY_FILE_RANGE); }

void mark(int fd, enum outcome whole)
{
    if (!in_table(fd) || !may_shorten())
        return;
    bool is_marked = descriptors[fd].known && descriptors[fd].inode == marks[fd].inode;
    if (is_marked && marks[fd].whole == whole)
        return;
    struct stat status;
    uint32_t inode = inode_of(fd, &status);
    marks[fd] = (struct mark){inode, whole, false};
    raise_to(&marks_end, fd + 1);
    for (int other = 0; other < descriptors_end; other++)
        if (descriptors[other].inode == inode)
            descriptors[other].known = false;
    if (whole == EDGE_TRIGGERED)
        examine(fd); /* so that arming it again is free */
}

void note_pipe_size(int fd)
{
    if (in_table(fd))
        descriptors[fd].measured = true;
}

void note_epoll(int fd)
{
    if (in_table(fd))
        descriptors[fd].in_epoll = true;
}

void note_pair(const int *fds, enum outcome whole)
{
    forget(fds[0]);
    forget(fds[1]);
    if (whole != PASSED)
        mark(fds[0], whole);
    if (whole == PIPE_WORD && in_table(fds[0]) && in_table(fds[1]))
        marks[fds[1]] = (struct mark){marks[fds[0]].inode, PASSED, true};
}

void note_flags(int fd, long flags)
{
    if (flags & O_DIRECT)
        mark(fd, DIRECT_IO);
    else if (in_table(fd) && descriptors[fd].whole == DIRECT_IO)
        forget(fd);
    else if (flags & O_NONBLOCK && in_table(fd) && marks[fd].writes_own_pipe && may_shorten() &&
             describe(fd).inode == marks[fd].inode)
        mark(fd, SELF_PIPE);
}
