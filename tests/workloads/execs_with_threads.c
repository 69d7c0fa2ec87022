/* The last of many threads runs the program again, for ever. It prints a line each time. */
#include <pthread.h>
#include <unistd.h>

static void *idle(void *unused)
{
    while (pause())
        ;
    return unused;
}

static void *start_again(void *program)
{
    usleep(3000);
    if (write(1, "\n", 1) == 1)
        execl(program, program, NULL);
    _exit(1);
}

int main(int argc, char **argv)
{
    pthread_t thread;
    for (int started = 0; started < 100; started++)
        pthread_create(&thread, NULL, idle, NULL);
    pthread_create(&thread, NULL, start_again, argv[argc - 1]);
    idle(NULL);
}
