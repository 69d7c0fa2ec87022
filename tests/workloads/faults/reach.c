/* `reach BUG` copies ./input to ./out, or does other work, with one bug on the line marked with its
 * name. With a second argument the bug is mended. It also builds statically and with musl. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int mended;
static char *volatile kept;

static void check(int failed)
{
    if (failed)
        perror("reach"), exit(1);
}

static int copy(int checks_reads, int checks_writes)
{
    char line[256];
    FILE *in = fopen("input", "r"), *out = fopen("out", "w");
    check(!in || !out);
    while (fgets(line, sizeof line, in)) /* stdio-read */
        check(fputs(line, out) < 0 && checks_writes); /* stdio-write */
    check(checks_reads && ferror(in));
    check(fclose(out));
    return 0;
}

static int map(int checks_size, int checks_mapping)
{
    int fd = open("out", O_RDWR | O_CREAT | O_TRUNC, 0644);
    check(fd < 0);
    check(ftruncate(fd, 4096) && checks_size); /* ftruncate */
    kept = mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, fd, 0); /* mmap */
    check(kept == MAP_FAILED && checks_mapping);
    *(volatile char *)kept = 'x'; /* dies */
    return 0;
}

static void on_signal(int number) { (void)number; }

/* With SA_RESTART, waitpid can't fail with EINTR, so the same code is right. */
static int wait_for_child(void)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = mended ? SA_RESTART : 0};
    sigaction(SIGWINCH, &action, NULL);
    int status = 0;
    pid_t child = fork();
    if (child == 0)
        _exit(7);
    check(child < 0);
    waitpid(child, &status, 0); /* waitpid */
    check(printf("%d\n", WEXITSTATUS(status)) < 0 || fflush(stdout));
    return 0;
}

static int list(void)
{
    DIR *folder = opendir("/usr");
    int count = 0;
    check(!folder);
    while (errno = 0, readdir(folder)) /* readdir */
        count++;
    check(mended && errno);
    check(printf("%d\n", count) < 0 || fflush(stdout));
    return 0;
}

static int hang(void)
{
    int fd = open("input", O_RDONLY);
    check(fd < 0);
    if (read(fd, &(char){0}, 1) < 0) /* hang */
        for (check(mended);;)
            pause(); /* stands */
    return 0;
}

__attribute__((noinline)) static void allocate(void) { kept = malloc(8); }

/* Two callers of one helper each forget to check. */
static int two_bugs(void)
{
    allocate();
    *(volatile char *)kept = 1;
    allocate();
    *(volatile char *)kept = 2;
    return 0;
}

__attribute__((noinline)) static void give_up(int fd)
{
    if (fd < 0)
        exit(0);
}

/* Three failures lead to one exit that has the wrong status. */
static int one_exit(void)
{
    give_up(dup(0));
    give_up(dup(1));
    give_up(dup(2));
    check(puts("done") < 0 || fflush(stdout));
    return 0;
}

int main(int argc, char **argv)
{
    mended = argc > 2;
#define CASE(name, call) if (!strcmp(argv[1], name)) return call
    CASE("stdio-read", copy(mended, 1));
    CASE("stdio-write", copy(1, mended));
    CASE("ftruncate", map(mended, 1));
    CASE("mmap", map(1, mended));
    CASE("waitpid", wait_for_child());
    CASE("readdir", list());
    CASE("hang", hang());
    CASE("two-bugs", two_bugs());
    CASE("one-exit", one_exit());
    return 2;
}
