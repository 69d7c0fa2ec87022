/* Loses one block, which it never checks. */
#include <stdlib.h>

static char *volatile block;

int main(void)
{
    block = malloc(24);
    block[0] = 1;
    block = NULL;
    return 3;
}
