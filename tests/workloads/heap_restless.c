/* Loses a block of 1001 bytes every 10 ms, while a thread keeps moving the only pointers to other
 * blocks between two far ends of memory. argv[1] is the size of what lies between, in MB. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 200 };

static void *volatile low[SLOTS], *volatile *high, *volatile ballast, *volatile sink;

static void *move(void *unused)
{
	for (unsigned round = 0;; round++) {
		int slot = rand() % SLOTS;
		void *volatile *from = low[slot] ? &low[slot] : &high[slot];
		void *volatile *to = low[slot] ? &high[slot] : &low[slot];

		*to = *from;
		*from = NULL;
		if (!*to || round % 50 == 0) {
			free(*to);
			*to = calloc(1, 4001);
		}
		usleep(200);
	}
	return unused;
}

int main(int argc, char **argv)
{
	size_t size = (size_t)atoi(argv[argc - 1]) << 20;
	struct timespec next;
	pthread_t thread;

	high = calloc(1, 1 << 20);
	memset(ballast = malloc(size + 1), 1, size);
	pthread_create(&thread, NULL, move, NULL);
	puts("ready");
	fflush(stdout);
	for (clock_gettime(CLOCK_MONOTONIC, &next);;) {
		sink = malloc(1001);
		sink = NULL;
		next.tv_nsec += 10000000;
		next.tv_sec += next.tv_nsec / 1000000000;
		next.tv_nsec %= 1000000000;
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL);
	}
}
