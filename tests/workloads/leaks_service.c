/* A busy service for `leaks -p`. Its threads hand lists to each other through memory, a pipe and
 * epoll. It loses only blocks of 1001 bytes, and one cache of 4001-byte blocks only grows.
 * It answers each line of input with its counts of rounds and of interrupted waits. */
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define APART __attribute__((noinline, noclone))

struct node {
    struct node *next;
};

static struct node *_Atomic shelves[256];
static struct node *volatile cache;
static _Atomic long rounds, interruptions;
static int channel[2], idle;

APART static struct node *push(struct node *list, size_t size)
{
    struct node *node = calloc(1, size);
    node->next = list;
    return node;
}

static void *hammer(void *argument)
{
    unsigned seed = (uintptr_t)argument;
    for (;; rounds++) {
        struct node *list = NULL;
        for (int length = rand_r(&seed) % 6; length >= 0; length--)
            list = push(list, 8 + rand_r(&seed) % 500);
        list = realloc(list, rand_r(&seed) % 8 ? 600 : 200000);
        list = __atomic_exchange_n(&shelves[rand_r(&seed) % 256], list, __ATOMIC_SEQ_CST);
        for (struct node *next; list; list = next) {
            next = list->next;
            free(list);
        }
    }
    return NULL;
}

static void *wait_for_events(void *argument)
{
    struct epoll_event event;
    for (;;)
        interruptions += epoll_wait(idle, &event, 1, -1) < 0 && errno == EINTR;
    return argument;
}

APART static void lose_and_hoard(void)
{
    __asm__ volatile("" : : "r"(push(NULL, 1001)) : "memory");
    cache = push(cache, 4001);
}

APART static void leave_with_the_kernel(long turn)
{
    struct epoll_event event = {EPOLLIN, {.ptr = turn % 20 ? NULL : push(NULL, 4002)}};
    if (event.data.ptr)
        epoll_ctl(idle, EPOLL_CTL_ADD, eventfd(0, 0), &event);
    void *message = push(NULL, 4003);
    if (write(channel[1], &message, 8) != 8 || (turn && read(channel[0], &message, 8) != 8))
        abort();
    if (turn)
        free(message);
}

static void *tick(void *argument)
{
    for (long turn = 0;; turn++) {
        leave_with_the_kernel(turn);
        lose_and_hoard();
        usleep(5000);
    }
    return argument;
}

int main(void)
{
    void *(*jobs[])(void *) = {hammer, hammer, hammer, wait_for_events, tick};
    idle = epoll_create1(0);
    if (pipe(channel))
        return 1;
    for (long i = 0; i < 5; i++)
        pthread_create(&(pthread_t){0}, NULL, jobs[i], (void *)i);
    do
        dprintf(1, "%ld %ld\n", rounds, interruptions);
    while (read(0, &(char){0}, 1) == 1);
}
