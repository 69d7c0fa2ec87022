/* What a name says about a function or a library. */
#include "calls.h"

/* These look at their return address, or don't return once to their caller. */
static const char unwrapped[] =
    "dlopen\0dlmopen\0dlsym\0dlvsym\0dl_iterate_phdr\0__libc_dl*\0_dl_*\0"
    "mcount\0_mcount\0__fentry__\0"
    "*setjmp\0*longjmp*\0[gs]etcontext\0swapcontext\0vfork\0__vfork\0sigreturn\0"
    "__libc_start_main\0exec[lv]*\0fexecve\0exit\0_[eE]xit\0quick_exit\0pthread_exit\0thrd_exit\0"
    "__pthread_unwind*\0abort\0__assert*\0__stack_chk_fail\0err\0errx\0verr\0verrx\0"
    "_Unwind_*\0__cxa_throw\0__cxa_rethrow\0";

const char *base_name(const char *path)
{
    const char *name = path;
    for (; *path; path++)
        name = *path == '/' ? path + 1 : name;
    return name;
}

/* Returns what follows the first part of a glob if that part matches `letter`, or else NULL. */
static const char *after_letter(const char *glob, char letter)
{
    if (*glob != '[')
        return *glob && (*glob == '?' || *glob == letter) ? glob + 1 : NULL;
    bool is_negated = glob[1] == '!', is_in = false;
    const char *first = glob + 1 + is_negated, *at;
    for (at = first; *at && (*at != ']' || at == first); at++) {
        bool is_range = at[1] == '-' && at[2] && at[2] != ']';
        is_in |= letter >= *at && letter <= at[2 * is_range];
        at += 2 * is_range;
    }
    return *at && is_in != is_negated ? at + 1 : NULL;
}

static bool matches(const char *glob, const char *name)
{
    const char *after_star = NULL, *taken_by_star = NULL, *rest;
    while (*name) {
        if (*glob == '*') {
            after_star = ++glob;
            taken_by_star = name;
        } else if ((rest = after_letter(glob, *name))) {
            glob = rest;
            name++;
        } else if (after_star) {
            glob = after_star;
            name = ++taken_by_star;
        } else {
            return false;
        }
    }
    while (*glob == '*')
        glob++;
    return !*glob;
}

bool is_listed(const char *globs, const char *name)
{
    for (; *globs; globs += length(globs) + 1)
        if (matches(globs, name))
            return true;
    return false;
}

bool can_be_wrapped(const char *name) { return !is_listed(unwrapped, name); }

uint8_t volume_of(const char *name)
{
    for (const char *entry = plan->volumes; *entry; entry += length(entry) + 1)
        if (same(entry + 1, name))
            return *entry;
    return 0;
}
