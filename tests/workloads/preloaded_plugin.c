#include <stdlib.h>

static void *volatile sink;

void *free_theirs_and_lose(void *theirs)
{
    free(theirs);
    sink = malloc(SIZE);
    return sink = NULL;
}
