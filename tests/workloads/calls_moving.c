/* Moves 100 bytes with each function, among others that end in the same code in musl. */
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

int main(void)
{
    char data[10] = {0};
    struct iovec part = {data, sizeof data};
    int pair[2], zero = open("/dev/zero", O_RDWR), moved = socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    for (int round = 0; round < 10; round++) {
        moved += write(zero, data, 10) + read(zero, data, 10);
        moved += writev(zero, &part, 1) + readv(zero, &part, 1);
        moved += pwrite(zero, data, 10, 0) + pread(zero, data, 10, 0);
        moved += send(pair[0], data, 10, 0);
        moved += recv(pair[1], data, 10, 0);
        close(dup(zero));
        lseek(zero, 0, SEEK_SET);
        fsync(zero);
    }
    return moved != 800;
}
