/* Asks each function and each kind of descriptor for a transfer, and prints what it got. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include "unfaulted.h"

#define SHOW(name, call) printf("%s %zd\n", name, (ssize_t)(call))
static char data[8192];
static volatile size_t hundred = 100; /* unknown to the compiler, so the fortified names are used */
static const struct iovec parts[] = {{data, 0}, {data, 40}, {data + 40, 60}}; /* read-only */

/* In a static build even __write can come out short. */
static ssize_t write_all(void *fd, const char *text, size_t size)
{
    for (size_t done = 0; done < size;)
        done += __write((long)fd, text + done, size - done);
    return size;
}

static int file(void)
{
    int fd = fileno(tmpfile());
    assert(ftruncate(fd, sizeof data) == 0);
    return fd;
}

static int loaded_socket(int type, int *other)
{
    int pair[2];
    socketpair(AF_UNIX, type, 0, pair);
    write_all((void *)(long)pair[1], data, type == SOCK_STREAM ? 1000 : 100);
    if (other)
        *other = pair[1];
    return pair[0];
}

static void functions(void)
{
    int fd = file(), stream = loaded_socket(SOCK_STREAM, NULL), ends[2];
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = 3};
    errno = EDOM;
    SHOW("read", read(fd, data, hundred));
    SHOW("pread", pread(fd, data, hundred, 0));
    SHOW("readv", readv(fd, parts, 3));
    SHOW("preadv", preadv(fd, parts, 3, 0));
    SHOW("preadv2", preadv2(fd, parts, 3, 0, 0));
    SHOW("write", write(fd, data, 100));
    SHOW("pwrite", pwrite(fd, data, 100, 0));
    SHOW("writev", writev(fd, parts, 3));
    SHOW("pwritev", pwritev(fd, parts, 3, 0));
    SHOW("pwritev2", pwritev2(fd, parts, 3, 0, 0));
    SHOW("recv", recv(stream, data, hundred, 0));
    SHOW("recvfrom", recvfrom(stream, data, hundred, 0, NULL, NULL));
    SHOW("recvmsg", recvmsg(stream, &message, 0));
    SHOW("send", send(stream, data, 100, 0));
    SHOW("sendto", sendto(stream, data, 100, 0, NULL, 0));
    SHOW("sendmsg", sendmsg(stream, &message, 0));
    SHOW("sendfile", sendfile(stream, fd, NULL, 100));
    assert(pipe(ends) == 0);
    SHOW("splice", splice(fd, NULL, ends[1], NULL, 100, 0));
    SHOW("copy_file_range", copy_file_range(fd, NULL, file(), NULL, 100, 0));
    assert(message.msg_iov == parts && message.msg_iovlen == 3);
    assert(errno == EDOM || errno == ENOTTY);
}

#define WHOLE(name, size, call) printf("%s %d\n", name, (call) == (size))

static void promises(void)
{
    int other, ends[2], fd = loaded_socket(SOCK_DGRAM, &other);
    WHOLE("datagram-read", 100, read(fd, data, 200));
    WHOLE("datagram-send", 100, send(other, data, 100, 0));
    WHOLE("seqpacket", 100, recv(loaded_socket(SOCK_SEQPACKET, NULL), data, 200, 0));
    WHOLE("waitall", 100, recv(loaded_socket(SOCK_STREAM, NULL), data, 100, MSG_WAITALL));
    fd = loaded_socket(SOCK_STREAM, NULL);
    WHOLE("peek", 100, recv(fd, data, 100, MSG_PEEK));
    WHOLE("after-peek", 100, read(fd, data, 100));
    ioctl(fd, FIONREAD, &other);
    WHOLE("after-fionread", 100, read(fd, data, 100));
    setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){100}, sizeof(int));
    WHOLE("low-water", 100, read(fd, data, 100));

    fd = loaded_socket(SOCK_STREAM, NULL);
    int twin = dup(fd);
    assert(read(twin, data, 2) > 0);
    epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN | EPOLLET, {0}});
    WHOLE("edge", 100, read(fd, data, 100));
    WHOLE("edge-write", 100, write(fd, data, 100));
    WHOLE("edge-twin", 100, read(twin, data, 100));

    fd = loaded_socket(SOCK_STREAM, &other);
    epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {0}});
    assert(read(fd, data, 100) < 100); /* level-triggered */
    close(other);
    WHOLE("hung-up", 100, read(fd, data, 100));

    WHOLE("eventfd", 8, read(eventfd(1, 0), data, 8));
    fd = timerfd_create(CLOCK_MONOTONIC, 0);
    timerfd_settime(fd, 0, &(struct itimerspec){{0, 0}, {0, 1}}, 0);
    WHOLE("timerfd", 8, read(fd, data, 8));
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    raise(SIGUSR1);
    WHOLE("signalfd", 128, read(signalfd(-1, &signals, 0), data, 128));
    inotify_add_watch(fd = inotify_init(), "/proc/self/exe", IN_OPEN);
    open("/proc/self/exe", O_RDONLY);
    WHOLE("inotify", 16, read(fd, data, 16));
    WHOLE("urandom", 32, read(open("/dev/urandom", O_RDONLY), data, 32));
    WHOLE("proc", 6, read(open("/proc/sys/kernel/ostype", O_RDONLY), data, 100));

    assert(pipe(ends) == 0);
    WHOLE("pipe-write", 4096, write(ends[1], data, 4096));
    WHOLE("pipe-word", 8, read(ends[0], data, 8));
    assert(pipe2(ends, O_NONBLOCK) == 0 && write(ends[1], data, 16) > 0);
    WHOLE("self-pipe", 16, read(ends[0], data, 512));
    assert(pipe(ends) == 0 && fcntl(ends[1], F_SETFL, O_NONBLOCK) == 0 && write(ends[1], data, 16));
    WHOLE("self-pipe-by-fcntl", 16, read(ends[0], data, 512));
    assert(pipe(ends) == 0 && fcntl(ends[1], F_GETPIPE_SZ) >= 8192);
    WHOLE("measured-pipe", 8192, write(ends[1], data, 8192));
    assert(pipe2(ends, O_DIRECT) == 0);
    __write(ends[1], data, 100);
    WHOLE("packet-pipe", 100, read(ends[0], data, 200));

    fd = file();
    assert(read(fd, data, 2) > 0);
    __close(fd); /* behind libc's back */
    assert(syscall(SYS_eventfd2, 1, 0) == fd);
    WHOLE("replaced", 8, read(fd, data, 8));

    void *aligned = aligned_alloc(4096, 4096);
    fd = file();
    if (fcntl(fd, F_SETFL, O_DIRECT) == 0)
        WHOLE("direct", 4096, read(fd, aligned, 4096));
}

/* The number of a descriptor that had to stay whole comes back as one that needn't. */
static void reuse(void)
{
    int ends[2], fd = eventfd(1, 0);
    SHOW("eventfd", read(fd, data, 8));
    close(fd);
    assert(file() == fd);
    SHOW("file", read(fd, data, 100));
    assert(pipe(ends) == 0);
    SHOW("large-pipe-write", write(ends[1], data, 4097));
    SHOW("small-pipe-write", write(ends[1], data, 100));
    SHOW("pipe-read", read(ends[0], data, 50));
    SHOW("nothing", read(fd, data, 0));
}

int main(int argc, char **argv)
{
    stdout = fopencookie((void *)1, "w", (cookie_io_functions_t){.write = write_all});
    if (!strcmp(argv[1], "functions"))
        functions();
    if (!strcmp(argv[1], "promises"))
        promises();
    if (!strcmp(argv[1], "reuse"))
        reuse();
    if (!strcmp(argv[1], "overflow"))
        SHOW("read", read(file(), (char[10]){0}, hundred));
    if (!strcmp(argv[1], "sizes"))
        for (int fd = file(), left = atoi(argv[2]); left--;)
            SHOW("pread", pread(fd, data, sizeof data, 0));
    return argc < 2;
}
