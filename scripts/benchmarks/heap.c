/* Leaves a million blocks behind, as an array, a tree or one long list. */
#include <stdlib.h>
#include <string.h>

#define BLOCKS 1000000

struct node {
    struct node *left, *right;
};

void *volatile root;

static struct node *tree(int size)
{
    struct node *node = size ? malloc(sizeof *node) : NULL;
    if (node)
        *node = (struct node){tree(size / 2), tree(size - 1 - size / 2)};
    return node;
}

int main(int count, char **words)
{
    const char *shape = count > 1 ? words[1] : "";
    if (!strcmp(shape, "tree")) {
        root = tree(BLOCKS);
    } else if (!strcmp(shape, "array")) {
        void **all = root = malloc(BLOCKS * sizeof *all);
        for (int i = 0; i < BLOCKS; i++)
            all[i] = calloc(1, sizeof(struct node));
    } else {
        for (int i = 0; i < BLOCKS; i++) {
            struct node *node = malloc(sizeof *node);
            *node = (struct node){root, NULL};
            root = node;
        }
    }
}
