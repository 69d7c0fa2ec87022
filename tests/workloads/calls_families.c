/* Every family of library functions, and tail calls into and inside the library. Build with -O2. */
#include "calls_expect.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

void *__memcpy_chk(void *, const void *, size_t, size_t);
void *__mempcpy_chk(void *, const void *, size_t, size_t);

static char text[4096] = "The quick brown fox", other[4096];
static char words[][8] = {"pear", "fig", "apple", "lime", "date", "kiwi", "plum"};

/* Each of these ends in a jump to the library, and so has a return address inside it. */
static int compare(const void *a, const void *b) { return DO(strcmp, a, b); }
static void on_signal(int number) { DO(getppid); }
static void *in_thread(void *block) { return DO(strchr, block, 'q'); }
static void release(void *block) { DO(free, block); }
static void once(void) { DO(srand, 1); }
static void at_exit(void) { DO(getgid); }
__attribute__((constructor)) static void before_main(void) { DO(getuid); }
__attribute__((destructor)) static void after_main(void) { DO(geteuid); }

static void memory_and_strings(void)
{
    TIMES(11) CALL(memcpy, other, text, 100);
    TIMES(5) CALL(memmove, other + 1, other, 20);
    TIMES(7) CALL(mempcpy, other, text, 3000);
    TIMES(3) CALL(memset, other, 0, 64);
    TIMES(4) CALL(memcmp, other, text, 16);
    TIMES(2) CALL(memchr, text, 'f', 19);
    TIMES(2) CALL(memccpy, other, text, 'q', 19);
    TIMES(13) CALL(strlen, text);
    TIMES(6) DO(free, CALL(strdup, text));
    TIMES(2) DO(free, CALL(strndup, text, 5));
    TIMES(3) DO(free, CALL(reallocarray, CALL(calloc, 3, 8), 100, 8));
    TIMES(3) DO(free, CALL(realloc, CALL(realloc, NULL, 10), 5000));
    TIMES(9) CALL(strcasecmp, text, other);
    TIMES(2) CALL(strncasecmp, text, other, 3);
    TIMES(3) CALL(strcpy, other, text);
    TIMES(2) CALL(stpcpy, other, text);
    TIMES(2) CALL(strcat, other, text);
    TIMES(2) CALL(strncpy, other, text, 50);
    TIMES(3) CALL(strstr, text, "b");
    TIMES(3) CALL(strspn, text, "The");
    TIMES(2) CALL(strtol, "42", NULL, 10);
    TIMES(3) CALL(atoi, "42");
    TIMES(2) CALL(toupper, OPAQUE('a'));
    DO(explicit_bzero, other, 8);
#ifdef __GLIBC__
    TIMES(8) CALL(__memcpy_chk, other, text, 10, sizeof other);
    TIMES(2) CALL(__mempcpy_chk, other, text, 10, sizeof other);
    CALL(arc4random);
#endif
}

static void sorting_and_searching(void)
{
    TIMES(2) DO(qsort, words, 7, sizeof *words, compare);
    CHECK(CALL(bsearch, "lime", words, 7, sizeof *words, compare));
    void *root = NULL;
    TIMES(7) CALL(tsearch, CALL(strdup, words[round_]), &root, compare);
    CHECK(CALL(tfind, "fig", &root, compare));
    DO(tdestroy, root, release);
    CALL(hcreate, 20);
    TIMES(7) CALL(hsearch, ((ENTRY){words[round_], NULL}), ENTER);
    DO(hdestroy);
}

static void clocks_and_streams(void)
{
    struct timespec now, moment = {0, 1000};
    struct tm parts;
    TIMES(4) CALL(clock_gettime, CLOCK_REALTIME, &now);
    TIMES(2) CALL(localtime_r, &now.tv_sec, &parts);
    TIMES(3) CALL(mktime, &parts);
    CALL(strftime, other, 100, "%c %Z", &parts);
    CALL(nanosleep, &moment, NULL);

    FILE *file = CALL(tmpfile);
    TIMES(5) CALL(fprintf, file, "%s %d %f\n", text, 1, 2.5);
    TIMES(3) CALL(fwrite, text, 4, 5, file);
    TIMES(2) CALL(fputs, text, file);
    CALL(fflush, file);
    DO(rewind, file);
    TIMES(2) CALL(fgets, other, 100, file);
    TIMES(2) CALL(fread, other, 2, 6, file);
    CALL(fclose, file);
    TIMES(6) CALL(snprintf, other, 100, "%s%5d", text, 3);

    /* Unbuffered, so that these end in a jump through the stream's table of methods. */
    file = CALL(fopen, "/dev/zero", "r+");
    CALL(setvbuf, file, NULL, _IONBF, 0);
    TIMES(9) CALL(putc, 'x', file);
    TIMES(3) CALL(getc_unlocked, file);
    int fd = CALL(fileno, file);
    TIMES(3) CALL(write, fd, text, 7);
    TIMES(2) CALL(read, fd, other, 9);
    CALL(read, -1, other, 9);
}

static void wide_text_and_maths(void)
{
    wchar_t wide[64], copy[64];
    CALL(setlocale, LC_ALL, "C.UTF-8");
    CALL(localeconv);
    TIMES(2) CALL(strcoll, text, other);
    TIMES(2) CALL(mbstowcs, wide, "h\xc3\xa9llo", 64);
    TIMES(3) CALL(mbrtowc, wide, "\xc3\xa9", 2, NULL);
    TIMES(4) CALL(wcslen, wide);
    TIMES(2) CALL(wcsncpy, copy, wide, 3);
    TIMES(2) CALL(wmemcpy, copy, wide, 3);
    TIMES(2) CALL(iswalpha, OPAQUE(L'x'));
    TIMES(3) CALL(strerror, OPAQUE(ENOENT));
    CALL(__errno_location);
    TIMES(5) CALL(sin, OPAQUE(0.5));
    TIMES(4) CALL(pow, OPAQUE(2.0), 0.3);
    TIMES(3) CALL(exp, OPAQUE(0.5));
    TIMES(2) CALL(log, OPAQUE(-1.0));
    TIMES(2) CALL(floor, OPAQUE(2.5));
    TIMES(2) CALL(sqrtf, OPAQUE(2.0f));
    TIMES(2) CALL(tgamma, OPAQUE(2.5));
}

static void threads_and_signals(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static pthread_once_t first = PTHREAD_ONCE_INIT;
    pthread_t thread;
    TIMES(3) {
        CALL(pthread_create, &thread, NULL, in_thread, text);
        CALL(pthread_join, thread, NULL);
        CALL(pthread_mutex_lock, &lock);
        CALL(pthread_mutex_unlock, &lock);
        CALL(pthread_once, &first, once);
    }
    CALL(signal, SIGUSR1, on_signal);
    TIMES(4) CALL(raise, SIGUSR1);
}

int main(void)
{
    atexit(at_exit); /* whether this is a library call depends on the build */
    memory_and_strings();
    sorting_and_searching();
    clocks_and_streams();
    wide_text_and_maths();
    threads_and_signals();
    return DO(atol, "0");
}
