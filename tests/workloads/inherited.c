// Prints all that a process inherits, so that two ways of starting it can be compared.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

int main(int argc, char **argv, char **environment)
{
    for (int i = 0; i < argc; i++)
        printf("argument %s\n", argv[i]);
    for (; *environment; environment++)
        printf("variable %s\n", *environment);
    struct stat file;
    for (int fd = 0; fd < 1024; fd++)
        if (fstat(fd, &file) == 0)
            printf("descriptor %d type %o inode %lu\n", fd, file.st_mode & S_IFMT,
                   S_ISREG(file.st_mode) ? file.st_ino : 0);
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            printf("ignored %d\n", number);
        if (sigismember(&mask, number) == 1)
            printf("blocked %d\n", number);
    }
    struct rlimit limit;
    for (int resource = 0; getrlimit(resource, &limit) == 0; resource++)
        printf("limit %d %lu %lu\n", resource, limit.rlim_cur, limit.rlim_max);
    gid_t groups[64];
    for (int i = getgroups(64, groups); i-- > 0;)
        printf("group %u\n", groups[i]);
    printf("user %u %u group %u %u\n", getuid(), geteuid(), getgid(), getegid());
    printf("umask %o\nfolder %s\n", umask(0), get_current_dir_name());
}
