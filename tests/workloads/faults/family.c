/* Threads, children and hostile moments, each of which reads its own file and prints the sizes. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "unfaulted.h"

static char *self;

static void *report(void *name)
{
    char line[300], data[1000];
    unsigned char delay;
    assert(getrandom(&delay, 1, 0) == 1);
    usleep(delay * 20); /* so that the order differs from run to run */
    int fd = open("/proc/self/exe", O_RDONLY), size = sprintf(line, "%s ", (char *)name);
    for (int round = 0; round < 12; round++)
        size += sprintf(line + size, "%zd,", pread(fd, data, sizeof data, 0));
    line[size++] = '\n';
    __write(1, line, size);
    close(fd);
    return NULL;
}

static void *with_a_child(void *name)
{
    if (fork() == 0)
        report(strcat(strcpy((char[40]){0}, name), "-child")), _exit(0);
    return report(name);
}

static void everyone(void)
{
    pthread_t threads[3];
    char *names[] = {"thread1", "thread2", "thread3"}, command[300];
    for (int index = 0; index < 3; index++)
        pthread_create(&threads[index], NULL, with_a_child, names[index]);
    for (int index = 0; index < 3; index++)
        pthread_join(threads[index], NULL);
    posix_spawn(NULL, self, NULL, NULL, (char *[]){self, "report", "spawn1", NULL}, environ);
    posix_spawn(NULL, self, NULL, NULL, (char *[]){self, "report", "spawn2", NULL}, NULL);
    if (vfork() == 0)
        execle(self, self, "report", "vfork", NULL, (char *[]){"LD_PRELOAD=libm.so.6", NULL});
    if (fork() == 0) {
        clearenv();
        closefrom(3);
        sprintf(command, "%s report system", self);
        assert(system(command) == 0);
        sprintf(command, "%s report popen", self);
        assert(pclose(popen(command, "w")) == 0);
        if (getuid() == 0)
            assert(setgid(65534) == 0 && setuid(65534) == 0);
        fexecve(open(self, O_RDONLY), (char *[]){self, "report", "nobody", NULL}, (char *[]){NULL});
    }
    report("main");
    while (wait(NULL) > 0)
        ;
}

static int exe;
static void on_timer(int signal)
{
    char data[100];
    assert(signal && pread(exe, data, sizeof data, 0) > 0);
}

static void *churn(void *forks)
{
    for (int round = 0; round < 20000; round++) {
        void *volatile block = malloc(round);
        free(realloc(block, round + 1));
        on_timer(1);
        if (forks && round % 1000 == 0 && fork() == 0)
            on_timer(1), _exit(0);
    }
    return NULL;
}

static void storm(void)
{
    pthread_t threads[3];
    exe = open("/proc/self/exe", O_RDONLY);
    signal(SIGALRM, on_timer);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    for (long index = 0; index < 3; index++)
        pthread_create(&threads[index], NULL, churn, (void *)index);
    for (int index = 0; index < 3; index++)
        pthread_join(threads[index], NULL);
    for (int status; wait(&status) > 0;)
        assert(status == 0);
    assert(!dlopen("/no/such.so", RTLD_NOW));
    assert(fsync(-1) < 0 && dlerror());
    puts("calm");
}

__attribute__((constructor)) static void early(void)
{
    if (getenv("REPORT_EARLY"))
        free(malloc(1)), report("constructor");
}

int main(int argc, char **argv)
{
    self = argv[0];
    if (!strcmp(argv[1], "everyone"))
        everyone();
    if (!strcmp(argv[1], "storm"))
        storm();
    if (!strcmp(argv[1], "report"))
        report(argv[2]);
    if (!strcmp(argv[1], "crash"))
        report("crash"), raise(atoi(argv[2]));
    if (!strcmp(argv[1], "daemon") && daemon(1, 1) == 0)
        usleep(atoi(argv[2]) * 1000), report("daemon");
    return argc < 2;
}
