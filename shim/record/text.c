/* Text and memory, without libc. The compiler itself emits calls of memcpy and memset. */
#include "record.h"

void *memcpy(void *to, const void *from, size_t size)
{
    for (size_t index = 0; index < size; index++)
        ((char *)to)[index] = ((const char *)from)[index];
    return to;
}

void *memset(void *to, int byte, size_t size)
{
    for (size_t index = 0; index < size; index++)
        ((char *)to)[index] = byte;
    return to;
}

size_t length(const char *text)
{
    size_t count = 0;
    while (text[count])
        count++;
    return count;
}

const char *after(const char *text, const char *prefix)
{
    while (*prefix)
        if (*text++ != *prefix++)
            return NULL;
    return text;
}

bool same(const char *one, const char *other)
{
    const char *rest = after(one, other);
    return rest && !*rest;
}

char *append(char *at, const char *text)
{
    while ((*at = *text++))
        at++;
    return at;
}

char *append_number(char *at, uint32_t number)
{
    char digits[11] = "", *first = digits + 10;
    do
        *--first = '0' + number % 10;
    while (number /= 10);
    return append(at, first);
}
