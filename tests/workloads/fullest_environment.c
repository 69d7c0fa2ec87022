// Runs a command with an environment that has odd entries, and is as large as execve allows.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { LONG_VARIABLES = 20, LENGTH = 100000 };

static char *variable(int number)
{
    char *text = calloc(LENGTH + 1, 1);
    memset(text, 'x', LENGTH);
    text[sprintf(text, "V%d", number)] = '=';
    return text;
}

int main(int argc, char **argv)
{
    struct rlimit stack;
    getrlimit(RLIMIT_STACK, &stack);
    stack.rlim_cur = 8 << 20; // execve takes a quarter of this
    setrlimit(RLIMIT_STACK, &stack);
    char *environment[64] = {"A=1", "A=2", "bare", "", "=x", "PATH=/usr/bin"}, *last = NULL;
    for (int i = 0; i <= LONG_VARIABLES; i++)
        environment[6 + i] = last = variable(i);
    for (int length = LENGTH; argc > 1 && length > 0; length -= 16) {
        last[length] = 0;
        execve(argv[1], argv + 1, environment);
        if (errno != E2BIG)
            break;
    }
    perror("execve");
    return 1;
}
