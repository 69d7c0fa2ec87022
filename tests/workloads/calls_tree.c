/* Every way to start code: threads, fork, vfork, posix_spawn, exec and dlopen.
 * `calls_tree PLUGIN PROGRAM...` starts each PROGRAM, a build of this file, in each way. */
#include "calls_expect.h"

#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char text[] = "some text";

__attribute__((constructor)) static void first(void) { CALL(strrchr, text, 't'); }

#ifdef PLUGIN
int plugin(void) { return CALL(strcspn, text, "x"); }
#else
static void *work(void *unused)
{
    TIMES(50) CALL(strlen, text);
    return NULL;
}

static void *replace(void *program)
{
    work(NULL);
    CALL(execl, program, program, NULL);
    return NULL;
}

static void reap(pid_t pid)
{
    int status;
    CHECK(CALL(waitpid, pid, &status, 0) == pid && status == 0);
}

static void with_threads(void *(*routine)(void *), void *argument, int count)
{
    pthread_t threads[count];
    TIMES(count) CALL(pthread_create, &threads[round_], NULL, routine, argument);
    TIMES(count) CALL(pthread_join, threads[round_], NULL);
}

static void *replace_when_told(void *program)
{
    while (!OPAQUE(*(volatile char *)text == 'S'))
        kernel(SYS_sched_yield, 0, 0, 0);
    return replace(program);
}

static void start_in_each_way(char *program)
{
    pid_t pid;
    if (!(pid = CALL(fork)))
        replace(program);
    reap(pid);
    if (!(pid = DO(vfork)))
        replace(program);
    reap(pid);
    CHECK(!CALL(posix_spawn, &pid, program, NULL, NULL, ((char *[]){program, NULL}), environ));
    reap(pid);
    CALL(execve, "/no/such/file", environ, environ); /* posix_spawn's call of it must not count */
    if (!(pid = CALL(fork))) {
        pthread_t thread;
        CALL(pthread_create, &thread, NULL, replace_when_told, program);
        *(volatile char *)text = 'S';
        for (;;)
            kernel(SYS_pause, 0, 0, 0);
    }
    reap(pid);
}

static void load(const char *path)
{
    void *library = CALL(dlopen, path, RTLD_NOW);
    int (*plugin)(void) = CALL(dlsym, library, "plugin");
    TIMES(3) plugin();
    CALL(dlclose, library);
    double (*function)(double) = CALL(dlsym, CALL(dlopen, "libm.so.6", RTLD_LAZY), "cbrt");
    TIMES(4) SAY("cbrt"), function(8);
    int (*compare)(const char *, const char *) = CALL(dlsym, RTLD_NEXT, "strverscmp");
    TIMES(5) SAY("strverscmp"), compare(text, text);
    CHECK(!CALL(dlsym, RTLD_DEFAULT, "no_such_function") && CALL(dlerror));
    DO(free, CALL(malloc, 1));
}

int main(int count, char **arguments)
{
    with_threads(work, NULL, 3);
    pid_t pid = CALL(fork);
    if (!pid) {
        work(NULL);
        DO(_exit, 0);
    }
    reap(pid);
    if (count > 1 && *arguments[1])
        load(arguments[1]);
    for (int index = 2; index < count; index++)
        start_in_each_way(arguments[index]);
    return 0;
}
#endif
