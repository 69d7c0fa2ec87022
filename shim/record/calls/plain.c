/* A shorter way for the functions of libc that programs call most.
 *
 * They take no argument on the stack, and libc doesn't call them through a stub. So an ordinary
 * wrapper will do, which needs no site and costs less than half as much. */
#include "calls.h"

static const char *const names[] = {
    "memcpy", "memmove", "memset", "memcmp", "bcmp", "memchr", "memrchr", "mempcpy",
    "__memcpy_chk", "__memset_chk", "strlen", "strnlen", "strcmp", "strncmp", "strcoll", "strcpy",
    "strncpy", "stpcpy", "strcat", "strchr", "strrchr", "strstr", "strspn", "strcspn", "strdup",
    "strcasecmp", "strncasecmp", "strtol", "tolower", "toupper", "mbrtowc", "mbsinit", "wcslen",
    "__errno_location", "__ctype_b_loc", "__ctype_tolower_loc", "__ctype_toupper_loc",
    "__ctype_get_mb_cur_max", "pthread_mutex_lock", "pthread_mutex_unlock", "pthread_getspecific",
    "pthread_self", "getc", "putc", "fputc", "fputs",
};
/* libc reaches these through the PLT of a program that is at a fixed address and points to them. */
static const char *const allocators[] = {"malloc", "calloc", "realloc", "free"};

struct function *plain_functions[MAX_PLAIN];
uintptr_t plain_targets[MAX_PLAIN];
uint64_t plain_keys[MAX_PLAIN];
static unsigned plain_count, first_modules;

/* All ones, but 0 in a new child until it has rows of its own. */
uint64_t plain_way_open[LARGEST_PAGE_BYTES / 8] PAGE_ALIGNED;

static void make_plain(const struct library *libc, const char *name)
{
    uint32_t index = 0;
    for (struct function *function; plain_count < MAX_PLAIN && (function = next_named(libc, name, &index));) {
        plain_keys[plain_count] = (uint64_t)(function - functions) << FUNCTION_SHIFT;
        plain_functions[plain_count++] = function;
        function->plain = plain_count;
        if (function->target) /* An IFUNC's resolver gives the stub out. */
            libc->symbols[index].st_value = stub_of(function) - libc->module->bias;
    }
}

void start_plain_way(void)
{
    first_modules = module_count;
    wipe_on_fork(plain_way_open, sizeof plain_way_open);
}

/* A libc that can be unloaded has none, and nor has any if rows depend on the caller. */
void choose_plain_functions(const struct library *libc)
{
    if (libc->module >= modules + first_modules || plan->callers != CALLERS_NONE)
        return;
    for (unsigned index = 0; index < COUNT(names); index++)
        make_plain(libc, names[index]);
    for (unsigned index = 0; modules[0].bias && index < COUNT(allocators); index++)
        make_plain(libc, allocators[index]);
}

void open_plain_way(const struct function *function)
{
    plain_targets[function->plain - 1] = function->target;
    PUBLISH(*(_Atomic uint64_t *)plain_way_open, UINT64_MAX);
}
