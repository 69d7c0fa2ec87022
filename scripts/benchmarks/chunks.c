/* Builds a heap of argv[2] chunks in the shape argv[1], prints a line, and waits for a
 * signal. One chunk in a thousand is lost. argv[3] is the mean size of a chunk. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct node { struct node *left, *right; };

struct node **table, *root;
void *volatile sink;

int main(int argc, char **argv)
{
	size_t count = atol(argv[2]), mean = argc > 3 ? atol(argv[3]) : 64;
	struct node **nodes = malloc(count * sizeof(*nodes));

	for (size_t i = 0; i < count; i++) {
		nodes[i] = calloc(1, 16 + rand() % (2 * mean - 56));
		if (i % 1000 == 0)
			sink = calloc(1, 100);
	}
	for (size_t i = count - 1; i && strcmp(argv[1], "list"); i--) {
		size_t other = rand() % i;
		struct node *node = nodes[i];

		nodes[i] = nodes[other];
		nodes[other] = node;
	}
	for (size_t i = 1; i < count; i++) {
		if (!strcmp(argv[1], "tree"))
			*(i % 2 ? &nodes[(i - 1) / 2]->left : &nodes[(i - 1) / 2]->right) = nodes[i];
		else if (strstr(argv[1], "list"))
			nodes[i - 1]->left = nodes[i];
	}
	if (!strcmp(argv[1], "array")) {
		table = nodes;
	} else {
		root = nodes[0];
		free(nodes);
	}
	puts("ready");
	fflush(stdout);
	alarm(600);
	return pause();
}
