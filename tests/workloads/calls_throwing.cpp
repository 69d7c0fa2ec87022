// Catches, in the very function that called qsort, what the comparator throws.
#include <cstdio>
#include <cstdlib>

static int destroyed;

struct Guard {
    ~Guard() { destroyed++; }
};

int main()
{
    int numbers[] = {1, 2}, caught = 0;
    for (int round = 0; round < 1000; round++) {
        try {
            Guard guard;
            qsort(numbers, 2, sizeof *numbers, [](const void *, const void *) -> int { throw 1; });
        } catch (int) {
            caught++;
        }
    }
    printf("%d caught, %d destroyed\n", caught, destroyed);
}
