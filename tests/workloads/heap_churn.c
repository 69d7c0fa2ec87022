/* Random allocations and frees in several arenas. Every block that remains is in use, and the
 * only way to it is along a list. Sizes of both parities alternate at random. */
#include <pthread.h>
#include <stdlib.h>

enum { THREADS = 3, LISTS = 500 };

struct node { long untouched[2]; struct node *next; };
static struct node *lists[THREADS][LISTS];
static unsigned seed;

static void *churn(void *number)
{
	unsigned state = seed * THREADS + (long)number;

	for (int i = 0; i < 20000; i++) {
		struct node **head = &lists[(long)number][rand_r(&state) % LISTS], *node = *head;
		int limit = (int[]){100, 100, 700, 120000}[rand_r(&state) % 4];

		if (node && rand_r(&state) % 5 < 2) {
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

	seed = argc > 1 ? atoi(argv[1]) : 0;
	for (long i = 1; i < THREADS; i++)
		pthread_create(&threads[i], NULL, churn, (void *)i);
	churn(0);
	for (int i = 1; i < THREADS; i++)
		pthread_join(threads[i], NULL);
}
