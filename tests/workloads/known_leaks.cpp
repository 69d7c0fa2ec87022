// An old project's leaks. With an argument, a new one joins them, through the same helper.
#include <cstdlib>
#include <cstring>
#include <vector>

struct Table {
    std::vector<int> rows;
    explicit Table(int count) : rows(count) {}
};

static char *copy(const char *text) { return strdup(text); }
static void old_caller() { copy("known"); }
static void new_caller() { copy("fresh"); }

static void descend(int depth)
{
    if (depth)
        descend(depth - 1);
    else
        new Table(10);
}

static void wipe_stack()
{
    volatile char area[8192];
    for (auto &byte : area)
        byte = 0;
}

int main(int argc, char **)
{
    old_caller();
    descend(10 * argc);
    if (argc > 1)
        new_caller();
    wipe_stack();
}
