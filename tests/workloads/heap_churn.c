/* Random allocations and frees in several arenas. Every block that remains is in use, and the
 * only way to it is along a list. Sizes of both parities alternate at random.
 * With a second argument, it goes on until it is killed. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 3, LISTS = 500 };

struct node { long untouched[2]; struct node *next; };
static struct node *lists[THREADS][LISTS];
static unsigned seed;
static int is_endless;

static void *churn(void *number)
{
	unsigned state = seed * THREADS + (long)number;

	for (long i = 0; i < 20000 || is_endless; i++) {
		struct node **head = &lists[(long)number][rand_r(&state) % LISTS], *node = *head;
		int limit = (int[]){100, 100, 700, is_endless ? 2000 : 120000}[rand_r(&state) % 4];

		if (node && rand_r(&state) % 5 < (i < 20000 ? 2 : 3)) {
			*head = node->next;
			free(node);
		} else { /* the first words keep whatever malloc left there */
			node = malloc(sizeof(*node) + rand_r(&state) % limit);
			node->next = *head;
			*head = node;
		}
	}
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t threads[THREADS];

	if ((is_endless = argc > 2)) {
		cpu_set_t one_cpu = {};

		CPU_SET(sched_getcpu(), &one_cpu);
		sched_setaffinity(0, sizeof(one_cpu), &one_cpu);
		alarm(120);
		puts("ready");
		fflush(stdout);
	}
	seed = argc > 1 ? atoi(argv[1]) : 0;
	for (long i = 1; i < THREADS; i++)
		pthread_create(&threads[i], NULL, churn, (void *)i);
	churn(0);
	for (int i = 1; i < THREADS; i++)
		pthread_join(threads[i], NULL);
}
