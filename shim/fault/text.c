/* Strings, paths and globs, without libc: its versions may allocate, and would show in traces. */
#include "rules.h"

#include <fcntl.h>

size_t length(const char *text)
{
    size_t size = 0;
    while (text[size])
        size++;
    return size;
}

/* Copies what fits before `end`, and returns where the NUL went. */
char *append(char *at, const char *end, const char *text)
{
    while (*text && at + 1 < end)
        *at++ = *text++;
    *at = 0;
    return at;
}

char *append_number(char *at, const char *end, uint64_t number, unsigned base)
{
    char digits[21], *first = digits + sizeof digits - 1;
    *first = 0;
    do
        *--first = "0123456789abcdef"[number % base];
    while (number /= base);
    return append(at, end, first);
}

const char *after(const char *text, const char *prefix)
{
    while (*prefix)
        if (*text++ != *prefix++)
            return NULL;
    return text;
}

const char *find_text(const char *text, const char *wanted)
{
    for (; *text; text++)
        if (after(text, wanted))
            return text;
    return NULL;
}

bool same(const char *one, const char *other)
{
    const char *rest = after(one, other);
    return rest && !*rest;
}

const char *base_name(const char *path)
{
    const char *name = path;
    for (; *path; path++)
        if (*path == '/')
            name = path + 1;
    return name;
}

/* Matches one byte against the start of a glob, and returns the rest of the glob. */
static const char *match_one(const char *glob, unsigned char byte)
{
    if (*glob == '[') {
        bool negated = glob[1] == '!', found = false;
        const unsigned char *first = (const unsigned char *)glob + 1 + negated, *at = first;
        for (; *at && (*at != ']' || at == first); at++) {
            unsigned char low = *at;
            if (at[1] == '-' && at[2] && at[2] != ']')
                at += 2;
            found |= low <= byte && byte <= *at;
        }
        if (*at)
            return found != negated ? (const char *)at + 1 : NULL;
    }
    return *glob == '?' || (unsigned char)*glob == byte ? glob + 1 : NULL;
}

static bool match(const char *glob, const char *text)
{
    const char *after_star = NULL, *retry = NULL, *rest;
    while (*text) {
        if (*glob == '*')
            after_star = ++glob, retry = text;
        else if ((rest = match_one(glob, *text)))
            glob = rest, text++;
        else if (after_star)
            glob = after_star, text = ++retry;
        else
            return false;
    }
    while (*glob == '*')
        glob++;
    return !*glob;
}

bool matches(const char *globs, const char *path)
{
    for (; *globs; globs += length(globs) + 1)
        if (match(globs, path) || match(globs, base_name(path)))
            return true;
    return false;
}

/* Writes the absolute name of `path` in the directory `fd`, or with no path, of `fd` itself. */
void locate(int fd, const char *path, char *out, size_t size)
{
    long used = 0;
    if (!path || *path != '/') {
        char link[48], *end = link + sizeof link, *name = append(link, end, PROC_FOLDER);
        if (fd == AT_FDCWD)
            append(name, end, "/cwd");
        else
            append_number(append(name, end, "/fd/"), end, (unsigned)fd, 10);
        used = KERNEL(readlinkat, AT_FDCWD, link, out, size - 1);
    }
    char *at = out + (used > 0 && !(path && used == 1) ? used : 0);
    while (path && *path) {
        const char *part = path;
        while (*path && *path != '/')
            path++;
        if (path - part == 2 && after(part, "..")) {
            while (at > out && *--at != '/')
                ;
        } else if (path - part > (*part == '.')) {
            at = append(at, out + size, "/");
            while (part < path && at + 1 < out + size)
                *at++ = *part++;
        }
        path += *path == '/';
    }
    *at = 0;
}
