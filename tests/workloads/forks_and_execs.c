/* Runs its argument while other threads are forking. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static _Atomic int forks;

static void *keep_forking(void *unused)
{
    for (;; forks++) {
        pid_t child = fork();
        if (!child)
            _exit(0);
        waitpid(child, NULL, 0);
    }
    return unused;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    for (int started = 0; started < 3; started++)
        pthread_create(&thread, NULL, keep_forking, NULL);
    while (forks < 6)
        usleep(1000);
    return argc < 2 || execv(argv[1], argv + 1);
}
