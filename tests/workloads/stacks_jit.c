/* Calls umask and malloc through two pieces of generated code: one keeps a frame pointer, and one is like a
 * trampoline of Python's. With an argument, it lists them in a perf map. A forked child does the
 * same, and adds a third piece, which only its own map lists. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

typedef void piece(void (*)(void));

#define FRAMED "\x55\x48\x89\xe5\xff\xd7\x5d\xc3" /* push rbp; mov rbp, rsp; call rdi; pop; ret */
#define TRAMPOLINE "\x48\x83\xec\x08\xff\xd7\x48\x83\xc4\x08\xc3"

static int lists;
static piece *framed, *trampoline;

static piece *generate(const char *code, const char *name)
{
    char *at = mmap(0, 16, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char path[64];
    sprintf(path, "/tmp/perf-%d.map", getpid());
    FILE *map = lists ? fopen(path, "a") : NULL;
    if (map) {
        fprintf(map, "%lx 10 %s\n", (long)at, name);
        fclose(map);
    }
    return (piece *)strcpy(at, code);
}

void PyUnstable_WritePerfMapEntry(void) {} /* With -rdynamic, it passes for Python. */

static void leaf(void)
{
    umask(0);
    free(malloc(77));
}

static void inner(void) { trampoline(leaf); }
static void outer(void) { framed(inner); }

int main(int count, char **arguments)
{
    lists = count > 1;
    framed = generate(FRAMED, "JS:*framed /app/a.js:3:1");
    trampoline = generate(TRAMPOLINE, "py::bounce:/app/b.py");
    if (!fork()) {
        generate(FRAMED, "void Child.own()")(outer);
        _exit(0);
    }
    outer();
    return wait(NULL) < 0;
}
