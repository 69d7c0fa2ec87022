// One small project for every recipe in docs/ci.md. It has its bugs only while BUGGY is set.
#include <stdlib.h>
#include <string.h>

int name_length(const char *name)
{
    char *copy = strdup(name); // the culprit
    int length = strlen(copy);
    if (!getenv("BUGGY"))
        free(copy);
    return length;
}

int main(void)
{
    for (int i = 0; i < 3; i++)
        if (name_length("world") != 5)
            return 1;
}
