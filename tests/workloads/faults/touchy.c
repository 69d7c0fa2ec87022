/* Programs that notice a careless preload. As a library, it has a `log` that is not libm's. */
#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

void log(const char *level, const char *text);
#ifdef LIBRARY
void log(const char *level, const char *text) { printf("%s %s\n", level, text); }
#else
int old_spawn(pid_t *, const char *, void *, void *, char **, char **);
__asm__(".symver old_spawn, posix_spawn@GLIBC_2.2.5");

#define ALLOW(name) \
    BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)

static int sandboxed(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(write), ALLOW(brk), ALLOW(getrandom),
        ALLOW(dup), ALLOW(exit_group), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)};
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &filter))
        return 2;
    free(malloc(10));
    for (const char *text = "old fd\n"; *text;)
        text += write(1, text, strlen(text));
    return write(dup(1), "new fd\n", 7) != 7;
}

int main(int argc, char **argv)
{
    if (argc > 1)
        return sandboxed();
    log("own", "log");
    /* Only the old version runs a file that has no `#!` under sh. */
    char *arguments[] = {"plain", NULL};
    int status = 0;
    printf("new-spawn %d\n", posix_spawn(NULL, "./plain", NULL, NULL, arguments, environ));
    printf("old-spawn %d\n", old_spawn(NULL, "./plain", NULL, NULL, arguments, environ));
    wait(&status);
    printf("status %d\n", WEXITSTATUS(status));
    return !argv;
}
#endif
