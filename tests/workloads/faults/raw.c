/* Reads ./input with an instruction of its own, and takes a failed read for its end. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>

#include "../machine.h"

static long raw_read(long fd, void *data, long size)
{
    return kernel(SYS_read, fd, (long)data, size);
}

int main(void)
{
    static char data[1 << 16];
    long fd = open("input", O_RDONLY), total = 0;
    for (long got; (got = raw_read(fd, data, sizeof data)) > 0;) /* raw */
        total += got;
    return fd < 0 || printf("read %ld\n", total) < 0 || fflush(stdout);
}
