// Calls libc from frames of every shape. Each shape loses a block of its own size, and prints that
// size and the stack that libgcc finds there.
#include <alloca.h>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHAPE extern "C" __attribute__((noipa))
#define KEEP(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

SHAPE void lose(size_t size)
{
    KEEP(malloc(size));
    void *frames[64];
    int count = backtrace(frames, 64);
    printf("stack %zu", size);
    for (int at = 1; at < count; at++)
        printf(" %p", frames[at]);
    puts("");
}

SHAPE void large_frame()
{
    char room[70000];
    lose(101);
    KEEP(room);
}

SHAPE void varying_frame(size_t size)
{
    void *room = alloca(size);
    large_frame();
    lose(102);
    KEEP(room);
}

SHAPE void aligned_frame()
{
    alignas(256) char room[256];
    lose(103);
    KEEP(room);
}

SHAPE void *in_thread(void *)
{
    lose(104);
    return nullptr;
}

static volatile sig_atomic_t has_rung;
SHAPE void on_alarm(int)
{
    lose(105);
    has_rung = 1;
}

SHAPE void interrupted_leaf()
{
    while (!has_rung)
        continue;
}

// With --lib, this is a traced function that signs its return address.
#ifdef LIBRARY
SHAPE long call_back(long, long, long, long, long, long, long, long, long ninth, void (*then)())
{
    then();
    return ninth;
}
#else
extern "C" long call_back(long, long, long, long, long, long, long, long, long, void (*)());

static int count_caught()
{
    int caught = 0;
    for (int round = 0; round < 300; round++) {
        try {
            call_back(1, 2, 3, 4, 5, 6, 7, 8, 9, [] { throw 1; });
        } catch (int) {
            caught += call_back(1, 2, 3, 4, 5, 6, 7, 8, 9, [] {}) == 9;
        }
    }
    return caught;
}

static size_t read_by_stdio(const char *path)
{
    static char text[1 << 16];
    FILE *file = fopen(path, "r");
    size_t size = fread(text, 1, sizeof text, file);
    fclose(file);
    return size;
}

int main(int count, char **arguments)
{
    varying_frame(1000 * count);
    aligned_frame();
    pthread_t thread;
    pthread_create(&thread, nullptr, in_thread, nullptr);
    pthread_join(thread, nullptr);
    if (count > 1) {
        signal(SIGALRM, on_alarm);
        ualarm(100000, 0);
        interrupted_leaf();
    }

    auto length_of = reinterpret_cast<size_t (*)(const char *)>(dlsym(RTLD_DEFAULT, "strlen"));
    size_t letters = 0;
    for (int round = 0; round < 1000; round++)
        letters += length_of("four");
    int status;
    if (!vfork())
        _exit(7);
    wait(&status);
    printf("caught %d, letters %zu, status %d, read %zu, %.1f\n", count_caught(), letters,
           WEXITSTATUS(status), read_by_stdio(arguments[0]), strtod("2.5", nullptr));
}
#endif
