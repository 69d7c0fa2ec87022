/* Reads ./input with an instruction of its own, and takes a failed read for its end. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static long raw_read(long fd, void *data, long size)
{
    long result = SYS_read;
    __asm__ volatile("syscall" : "+a"(result) : "D"(fd), "S"(data), "d"(size) : "rcx", "r11", "memory");
    return result;
}

int main(void)
{
    static char data[1 << 16];
    long fd = open("input", O_RDONLY), total = 0;
    for (long got; (got = raw_read(fd, data, sizeof data)) > 0;) /* raw */
        total += got;
    int error = chmod("input", 0644) ? errno : 0;
    return fd < 0 || printf("read %ld\nchmod %d\n", total, error) < 0 || fflush(stdout);
}
