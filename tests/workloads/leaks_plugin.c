/* A library that loses a block as it is loaded, and another when it is called. */
#include <stdlib.h>

static void *volatile sink;
static __thread void *volatile kept;

__attribute__((constructor)) static void plugin_start(void)
{
    sink = malloc(1201);
    sink = NULL;
}

void plugin_work(void)
{
    kept = malloc(4201);
    sink = malloc(1202);
    sink = NULL;
}
