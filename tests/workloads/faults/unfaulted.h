/* libc exports these second names, which the shim leaves alone. Workloads report by them. */
#include <sys/types.h>

ssize_t __write(int fd, const void *data, size_t size);
int __open(const char *path, int flags, ...);
int __close(int fd);
int __connect(int fd, const void *address, unsigned size);
