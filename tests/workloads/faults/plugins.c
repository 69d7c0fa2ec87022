/* As a library, a plugin. As a program, `plugins HOW LIBRARY` loads that one and calls it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef BALLAST
char ballast[BALLAST]; /* so that libm comes back at another address */
double power(double x) { return pow(x, 1.5); }

/* Returns the errno of a plain read times 100, plus that of a read by stdio. */
int read_twice(void)
{
    int plain = read(open("/etc/passwd", O_RDONLY), &(char){0}, 1) < 0 ? errno : 0;
    return plain * 100 + (fgetc(fopen("/etc/passwd", "r")) < 0 ? errno : 0);
}
#else
int main(int argc, char **argv)
{
    if (!strcmp(argv[1], "unload")) {
        for (int index = 2; index < argc; index++) {
            printf("cos %d\n", !!dlsym(RTLD_DEFAULT, "cos"));
            void *plugin = dlopen(argv[index], RTLD_NOW);
            printf("power%d %.3f\n", index, ((double (*)(double))dlsym(plugin, "power"))(4));
            dlclose(plugin);
        }
        return 0;
    }
    void *plugin = !strcmp(argv[1], "apart") ? dlmopen(LM_ID_NEWLM, argv[2], RTLD_LAZY)
                                             : dlopen(argv[2], RTLD_NOW | RTLD_DEEPBIND);
    printf("errors %d\n", ((int (*)(void))dlsym(plugin, "read_twice"))());
    return 0;
}
#endif
