// Unwinds out of a library function that a signal has interrupted. Needs -fnon-call-exceptions.
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <execinfo.h>
#include <pthread.h>
#include <sched.h>

static size_t (*volatile length_of)(const char *) = strlen;
static void (*volatile release)(void *) = free;
static char text[1 << 22];
static std::atomic<int> rounds, destroyed;

struct Witness {
    ~Witness() { destroyed++; }
};

static void *measure_for_ever(void *)
{
    Witness witness;
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
    for (;;)
        rounds += length_of(text) > 0;
}

static void throw_depth(int)
{
    void *frames[64];
    throw backtrace(frames, 64);
}

int main()
{
    memset(text, 'x', sizeof text - 1);
    for (int attempt = 0; attempt < 5; attempt++) {
        pthread_t thread;
        rounds = 0;
        pthread_create(&thread, nullptr, measure_for_ever, nullptr);
        while (rounds < 3)
            sched_yield();
        pthread_cancel(thread);
        pthread_join(thread, nullptr);
    }
    printf("%d destructors ran\n", destroyed.load());

    struct sigaction action = {};
    action.sa_handler = throw_depth;
    action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, nullptr);
    try {
        length_of(nullptr);
    } catch (int depth) {
        printf("strlen was %d frames deep\n", depth);
    }
    try {
        release(reinterpret_cast<void *>(4096));
    } catch (int depth) {
        printf("free was %d frames deep\n", depth);
    }
}
