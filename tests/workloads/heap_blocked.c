/* Moves 1 MB over its standard output by one call, which argv[1] names, and fails if that comes
 * back short. "repeat" writes again and again. With a second argument, it first waits for a probe
 * on malloc, loses a block, and keeps another in a register alone. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "machine.h"

enum { SIZE = 1 << 20 };

static char data[SIZE];
static void *volatile sink;

__attribute__((noinline)) static void scrub(void)
{
	char pad[32768];
	explicit_bzero(pad, sizeof(pad));
}

static long write_while_holding(void)
{
	char code[1024];

	memcpy(code, (void *)malloc, sizeof(code));
	alarm(60);
	while (!memcmp(code, (void *)malloc, sizeof(code)))
		usleep(1000);
	usleep(300000); /* until counting has begun */
	sink = malloc(4001);
	register void *held asm(PRESERVED_REGISTER) = sink;
	asm volatile("" : "+r"(held));
	sink = malloc(1001);
	sink = malloc(1);
	scrub();
	long written = syscall(SYS_write, 1, data, SIZE, 0, 0, 0);
	asm volatile("" : : "r"(held));
	return written;
}

int main(int argc, char **argv)
{
	struct iovec whole = {data, SIZE};

	if (argc > 2)
		return write_while_holding() != SIZE;
	if (!strcmp(argv[1], "writev"))
		return writev(1, &whole, 1) != SIZE;
	if (!strcmp(argv[1], "send"))
		return send(1, data, SIZE, 0) != SIZE;
	if (!strcmp(argv[1], "recv"))
		return recv(1, data, SIZE, MSG_WAITALL) != SIZE;
	while (write(1, data, SIZE) == SIZE)
		if (strcmp(argv[1], "repeat"))
			return 0;
	return 1;
}
