/* `planted BUG FILE` has one bug, on the line marked with its name. -DMENDED mends them all. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef MENDED
#define MENDED 0
#endif

static char data[1 << 16];
static void *volatile kept;

static void die(const char *what)
{
    perror(what);
    exit(1);
}

static int open_or_die(const char *path)
{
    int fd = open(path, O_RDONLY);
    if (fd < 0)
        die(path);
    return fd;
}

static size_t read_all(int fd, char *into, size_t size)
{
    size_t done = 0;
    for (ssize_t got; done < size && (got = read(fd, into + done, size - done)); done += got)
        if (got < 0)
            die("read");
    return done;
}

static void write_all(const char *from, size_t size)
{
    for (ssize_t done; size; from += done, size -= done)
        if ((done = write(1, from, size)) < 0)
            die("write");
}

static int finish(void)
{
    if (fflush(stdout) || ferror(stdout))
        die("stdout");
    return 0;
}

static int short_write(const char *path)
{
    size_t size = read_all(open_or_die(path), data, sizeof data);
    if (MENDED)
        write_all(data, size);
    else if (write(1, data, size) < 0) /* short-write */
        die("write");
    return 0;
}

static int short_read(const char *path)
{
    int fd = path ? open_or_die(path) : 0;
    ssize_t size = MENDED ? (ssize_t)read_all(fd, data, 16) : read(fd, data, 16); /* short-read */
    if (size != 16)
        die("header");
    write_all(data, 16);
    return 0;
}

static int read_error(const char *path)
{
    int fd = open_or_die(path);
    ssize_t size;
    while ((size = read(fd, data, 64)) > 0) /* read-error */
        write_all(data, size);
    if (MENDED && size < 0)
        die("read");
    return 0;
}

static int endless(const char *path)
{
    int fd = open_or_die(path);
    ssize_t size;
    while ((size = read(fd, data, sizeof data)) < 0) { /* endless */
        if (MENDED)
            die("read");
        pause();
    }
    return !size;
}

static int null_block(const char *path)
{
    char *copy = kept = malloc(strlen(path) + 1); /* null-block */
    if (MENDED && !copy)
        die("malloc");
    return !strcpy(kept, path);
}

static int late(const char *path)
{
    for (int round = 0; round < 100000; round++) {
        free(kept);
        kept = malloc(16); /* late */
        if (!kept && (MENDED || round < 10))
            die("malloc");
        *(volatile char *)kept = *path;
    }
    return 0;
}

static int in_child(const char *path)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        kept = malloc(1); /* in-child */
        _exit(MENDED && !kept ? 1 : !(*(volatile char *)kept = *path));
    }
    if (child < 0 || waitpid(child, &status, 0) < 0 || status)
        die("child");
    return 0;
}

static int gives_up(const char *path)
{
    if (!(kept = malloc(1))) /* gives-up */
        MENDED ? die(path) : abort();
    return 0;
}

static int double_free(const char *path)
{
    int fd = open_or_die(path);
    if (!(kept = malloc(16)))
        die("malloc");
    int failed = read(fd, kept, 16) < 0; /* double-free */
    if (failed && !MENDED)
        free(kept);
    free(kept);
    return failed;
}

static int full_disk(const char *path)
{
    printf("%zu\n", strlen(path)); /* full-disk */
    return MENDED ? finish() : 0;
}

/* The mended twin checks only fclose, which is enough for so little data. */
static int unchecked_close(const char *path)
{
    FILE *out = fopen("out.txt", "w");
    if (!out)
        die("out.txt");
    if (fwrite(path, 1, strlen(path), out) == 0 && !MENDED)
        die("fwrite");
    if (fclose(out) && MENDED) /* unchecked-close */
        die("fclose");
    return 0;
}

/* It survives one short read, but not two in a row. */
static int two_cuts(const char *path)
{
    int fd = open_or_die(path), tries = 0;
    for (ssize_t done = 0, got = 1; done < 64 && got && (MENDED || tries++ < 2); done += got)
        if ((got = read(fd, data + done, 64 - done)) < 0) /* two-cuts */
            die("read");
    write_all(data, 64);
    return 0;
}

static int skipped_input(const char *path)
{
    int fd = open(path, O_RDONLY); /* skipped-input */
    if (fd < 0 && MENDED)
        die(path);
    if (fd >= 0)
        write_all(data, read_all(fd, data, sizeof data));
    return 0;
}

__attribute__((noinline)) static int load(const char *path)
{
    char *volatile buffer = malloc(4000);
    if (!buffer)
        return 1;
    int fd = open(path, O_RDONLY); /* leak */
    if (fd >= 0 || MENDED)
        free(buffer);
    buffer = NULL;
    return fd < 0;
}

static int leak(const char *path)
{
    kept = malloc(77); /* lost in every run, so it is no finding */
    kept = NULL;
    return load(path);
}

/* The rest are right as they are. */
static int optional(const char *path)
{
    FILE *settings = fopen("input", "r");
    size_t size = settings ? fread(data, 1, 8, settings) : 0;
    printf("greeting: %s\n", size ? data : "hello");
    return finish() + !path;
}

static int warns(const char *path)
{
    if ((kept = malloc(100)))
        write_all(path, strlen(path));
    else
        perror("skipping");
    return 0;
}

__attribute__((noinline)) static int tree(int depth)
{
    if (!(kept = malloc(8)))
        die("malloc");
    return depth ? tree(depth - 1) * 3 % 7 + tree(depth - 1) + !kept : 0;
}

static int recursive(const char *path) { return tree(12) + !path; }
static int from_stdin(const char *path) { return short_read(NULL) + !path; }

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        int (*run)(const char *);
    } cases[] = {
        {"short-write", short_write}, {"short-read", short_read}, {"read-error", read_error},
        {"endless", endless}, {"null-block", null_block}, {"late", late}, {"in-child", in_child},
        {"gives-up", gives_up}, {"double-free", double_free}, {"full-disk", full_disk},
        {"unchecked-close", unchecked_close}, {"two-cuts", two_cuts}, {"leak", leak},
        {"skipped-input", skipped_input}, {"optional", optional}, {"warns", warns},
        {"recursive", recursive}, {"from-stdin", from_stdin},
    };
    for (size_t index = 0; argc == 3 && index < sizeof cases / sizeof *cases; index++)
        if (!strcmp(argv[1], cases[index].name))
            return cases[index].run(argv[2]);
    return 2;
}
