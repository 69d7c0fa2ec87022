/* Calls that are never faulted, but change what a descriptor is or what Linux promises of it. */
#include "shim.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

WRAP(int, epoll_ctl, int epoll, int operation, int fd, struct epoll_event *event)
{
    /* A short transfer would say "drained", and no further event would come. */
    if (operation != EPOLL_CTL_DEL && event && event->events & EPOLLET)
        mark(fd, EDGE_TRIGGERED);
    else if (operation == EPOLL_CTL_ADD)
        note_epoll(fd);
    return NEXT(epoll_ctl)(epoll, operation, fd, event);
}

WRAP(int, setsockopt, int fd, int level, int name, const void *value, socklen_t size)
{
    int result = NEXT(setsockopt)(fd, level, name, value, size);
    if (result == 0 && level == SOL_SOCKET && name == SO_RCVLOWAT && *(const int *)value > 1)
        mark(fd, WAITALL);
    return result;
}

static int made_pair(int result, int *fds, enum outcome whole)
{
    if (result == 0)
        note_pair(fds, whole);
    return result;
}

WRAP(int, pipe, int *fds) { return made_pair(NEXT(pipe)(fds), fds, PIPE_WORD); }

WRAP(int, pipe2, int *fds, int flags)
{
    enum outcome whole = flags & O_DIRECT ? DATAGRAM : flags & O_NONBLOCK ? SELF_PIPE : PIPE_WORD;
    return made_pair(NEXT(pipe2)(fds, flags), fds, whole);
}

WRAP(int, socketpair, int domain, int type, int protocol, int *fds)
{
    return made_pair(NEXT(socketpair)(domain, type, protocol, fds), fds, PASSED);
}

#define MAKES_FD(name, parameters, arguments) \
    WRAP(int, name, LIST parameters)          \
    {                                         \
        int fd = NEXT(name) arguments;        \
        forget(fd);                           \
        return fd;                            \
    }
MAKES_FD(socket, (int domain, int type, int protocol), (domain, type, protocol))
MAKES_FD(dup, (int old), (old))
MAKES_FD(dup2, (int old, int new), (old, new))
MAKES_FD(dup3, (int old, int new, int flags), (old, new, flags))

/* On x86-64 a variadic argument travels as a declared one does. */
#define FCNTL(name)                                               \
    WRAP(int, name, int fd, int command, long argument)           \
    {                                                             \
        int result = NEXT(name)(fd, command, argument);           \
        if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)     \
            forget(result);                                       \
        else if (command == F_SETFL && result == 0)               \
            note_flags(fd, argument);                             \
        return result;                                            \
    }
FCNTL(fcntl)
FCNTL(fcntl64)

WRAP(int, ioctl, int fd, unsigned long request, void *argument)
{
    int result = NEXT(ioctl)(fd, request, argument);
    if (result == 0 && request == FIONREAD && *(int *)argument > 0)
        promise(fd);
    return result;
}

WRAP(int, close_range, unsigned first, unsigned last, int flags)
{
    forget_from(first);
    return NEXT(close_range)(first, last, flags);
}

WRAP(void, closefrom, int first)
{
    forget_from(first);
    NEXT(closefrom)(first);
}
