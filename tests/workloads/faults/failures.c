/* Calls each function that can be failed, in the current folder, and prints its errno or "ok". */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "unfaulted.h"

static void show(const char *name, int error)
{
    char line[100]; /* no stdio, so that it allocates nothing */
    int size = snprintf(line, sizeof line, "%s %s\n", name, error ? strerrorname_np(error) : "ok");
    __write(1, line, size);
}

#define TRY(name, failed) show(name, (failed) ? errno : 0)
static void *volatile block;
static void *nothing(void *argument) { return argument; }

int main(int argc, char **argv)
{
    if (argc > 1)
        return 0;
    TRY("malloc", !(block = malloc(10)));
    TRY("calloc", !(block = calloc(10, 1)));
    TRY("realloc", !(block = realloc(block, 100)));
    TRY("reallocarray", !(block = reallocarray(block, 100, 2)));
    TRY("aligned_alloc", !(block = aligned_alloc(64, 64)));
    TRY("memalign", !(block = memalign(64, 64)));
    TRY("valloc", !(block = valloc(64)));
    show("posix_memalign", posix_memalign((void **)&block, 64, 64));

    int fd = __open("a.txt", O_RDWR | O_CREAT, 0600);
    TRY("open", open("a.txt", O_RDONLY) < 0);
    TRY("openat", openat(AT_FDCWD, "./sub/../b.db", O_RDWR | O_CREAT, 0600) < 0);
    TRY("write", write(fd, "data", 4) < 0);
    TRY("pread", pread(fd, (char[4]){0}, 4, 0) < 0);
    TRY("fsync", fsync(fd) < 0);
    TRY("close", close(fd) < 0);
    TRY("closed-anyway", fcntl(fd, F_GETFD) != -1);
    TRY("rename", rename("a.txt", "c.txt") < 0);

    int server = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);
    char address[110] = {AF_UNIX};
    socklen_t size = sizeof address;
    bind(server, (void *)address, 2);
    getsockname(server, (void *)address, &size);
    listen(server, 2);
    __connect(socket(AF_UNIX, SOCK_STREAM, 0), address, size);
    TRY("connect", connect(client, (void *)address, size) < 0);
    TRY("accept", accept(server, NULL, NULL) < 0);

    FILE *stream = fopen("d.txt", "w+");
    TRY("fopen", !stream);
    if (stream) {
        TRY("fwrite", fwrite("data", 1, 4, stream) != 4 && ferror(stream));
        clearerr(stream);
        TRY("fflush", fflush(stream) == EOF && ferror(stream));
        rewind(stream);
        TRY("fread", fread((char[4]){0}, 1, 4, stream) == 0 && ferror(stream));
        fseek(stream, 0, SEEK_END);
        fputs("more", stream);
        TRY("fclose", fclose(stream) == EOF);
    }

    struct stat status;
    struct timespec nap = {0, 1000}, left = {0, 0};
    int ends[2];
    DIR *folder = opendir(".");
    fd = __open("e.txt", O_RDWR | O_CREAT, 0600);
    TRY("freopen", !freopen("/dev/null", "r", stdin));
    TRY("ftruncate", ftruncate(fd, 10) < 0);
    show("fallocate", posix_fallocate(fd, 0, 10));
    TRY("mmap", mmap(NULL, 10, PROT_READ, MAP_SHARED, fd, 0) == MAP_FAILED);
    TRY("stat", stat(".", &status) < 0);
    TRY("lseek", lseek(fd, 0, SEEK_END) < 0);
    TRY("unlink", unlink("e.txt") < 0);
    TRY("mkdir", mkdir("new", 0700) < 0 || rmdir("new"));
    TRY("getdents", folder && !readdir(folder));
    TRY("pipe", pipe(ends) < 0);
    TRY("dup", syscall(SYS_dup, fd) < 0);
    TRY("poll", poll(NULL, 0, 1) < 0);
    TRY("epoll_wait", epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 1) < 0);
    TRY("nanosleep", nanosleep(&nap, &left) < 0 && left.tv_nsec == nap.tv_nsec);

    pthread_t thread;
    show("pthread_create", pthread_create(&thread, NULL, nothing, NULL));
    char *again[] = {argv[0], "child", NULL};
    show("posix_spawn", posix_spawn(NULL, argv[0], NULL, NULL, again, environ));
    pid_t child = vfork();
    if (child == 0)
        _exit(0);
    TRY("vfork", child < 0);
    if ((child = fork()) == 0)
        _exit(0);
    TRY("fork", child < 0);
    while (wait(NULL) > 0)
        ;
    TRY("exec", execl(argv[0], argv[0], "child", NULL));
    return 0;
}
