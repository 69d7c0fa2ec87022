// Loses one block through each way to allocate, from a function of its own.
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <malloc.h>
#include <new>
#include <thread>

struct alignas(64) Wide {
    char bytes[128];
};

static void *volatile sink;

#define LOSE(name, expression) extern "C" void name() { sink = (expression); }

LOSE(by_malloc, malloc(101))
LOSE(by_calloc, calloc(1, 102))
LOSE(by_realloc_of_null, realloc(sink = nullptr, 103))
LOSE(by_realloc, realloc(malloc(1), 104))
LOSE(by_reallocarray, reallocarray(sink = nullptr, 1, 105))
LOSE(by_aligned_alloc, aligned_alloc(64, 192))
LOSE(by_memalign, memalign(64, 107))
LOSE(by_valloc, valloc(108))
LOSE(by_posix_memalign, posix_memalign((void **)&sink, 64, 109) ? nullptr : sink)
LOSE(by_new, new int)
LOSE(by_new_array, new int[11])
LOSE(by_nothrow_array, new (std::nothrow) long[3])
LOSE(by_aligned_new, new Wide)
LOSE(by_aligned_array, new Wide[4])
LOSE(in_thread, malloc(110))

extern "C" void *make_owner() { return calloc(1, 40); }

extern "C" void by_owner()
{
    sink = make_owner();
    *(void **)sink = malloc(915);
}

static void wipe()
{
    sink = nullptr;
    volatile char stack[16384];
    for (auto &byte : stack)
        byte = 0;
}

int main()
{
    for (auto lose : {by_malloc, by_calloc, by_realloc_of_null, by_realloc, by_reallocarray,
                      by_aligned_alloc, by_memalign, by_valloc, by_posix_memalign, by_new,
                      by_new_array, by_nothrow_array, by_aligned_new, by_aligned_array, by_owner})
        lose();
    std::thread([] {
        in_thread();
        wipe();
    }).join();
    wipe();
}
