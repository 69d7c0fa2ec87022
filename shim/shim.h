/* What the shim's files share. The shim is a guest: it takes no lock, allocates nothing, holds no
 * descriptor, and makes its own system calls directly, which leaves errno alone. */
#pragma once

#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <sys/types.h>

#include "state.h"

#pragma GCC visibility push(hidden)

#define EXPORT __attribute__((visibility("default")))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define ADD(counter, amount) __atomic_fetch_add(&(counter), amount, __ATOMIC_RELAXED)
#define SWAP(place, expected, value) __sync_bool_compare_and_swap(&(place), expected, value)
#define LIST(...) __VA_ARGS__
#define CALLER __builtin_return_address(0)

/* WRAP defines an exported function, and NEXT gives the one that it hides. */
struct symbol {
    const char *name;
    void *address;
};
#define WRAP(type, name, ...)                            \
    EXPORT type wrap_##name(__VA_ARGS__) __asm__(#name); \
    static struct symbol symbol_##name __attribute__((unused)) = {#name, NULL}; \
    type wrap_##name(__VA_ARGS__)
#define ADDRESS(symbol) (likely((symbol).address) ? (symbol).address : resolve(&(symbol)))
#define NEXT(name) ((__typeof__(&wrap_##name))ADDRESS(symbol_##name))
void *resolve(struct symbol *symbol);
const struct link_map *own_module(void);

/* Dice are a function of the seed, the thread's place in the tree of threads and processes, and
 * the number of the call, so scheduling doesn't move them. */
struct thread {
    uint64_t lineage, children;
    uint64_t calls[FUNCTIONS], transfers[FUNCTIONS];
    bool busy, vforked;
};
extern __thread struct thread thread __attribute__((tls_model("initial-exec")));

struct process {
    pid_t pid;
    uint64_t lineage;
    bool managed; /* run by bpfsee, not preloaded by hand */
    bool threaded;
    unsigned quirks;
    const char *shim, *started_as;
    char exe[PATH_MAX];
};
extern struct process process;
extern struct state *state;
extern bool idle[FUNCTIONS]; /* known to be of no interest in this process */

struct call {
    enum function function;
    void *caller;
    int fd;                /* -1 if there is none; with `path`, its directory */
    int source;            /* where a copy between descriptors reads */
    const char *path, *new_path;
    size_t size;           /* bytes asked for; after decide(), bytes allowed */
    enum outcome whole;    /* why a transfer must stay whole, or PASSED */
    unsigned traits;
    bool cut, aimed;       /* set by decide(): it was shortened; a site's rule chose it */
    uint64_t ordinal, asked;
};

/* start.c */
bool start(void);
static inline bool watching(enum function function)
{
    return !likely(idle[function]) && start() && !idle[function] && !state->totals.over;
}

/* decide.c */
int decide(struct call *call);
int plain_error(enum function function, void *caller);
void settle(const struct call *call, ssize_t result);
void count(enum function function, enum outcome outcome, int amount);
void surprised(enum function function);
uint64_t roll(enum function function, uint64_t ordinal, uint64_t purpose);
static inline int error_for(enum function function, void *caller)
{
    return watching(function) ? plain_error(function, caller) : 0;
}

/* descriptors.c */
enum outcome reason_to_stay_whole(const struct call *call, bool recheck);
unsigned traits_of(int fd);
bool fd_is_aimed_at(int fd);
void forget(int fd);
void forget_from(unsigned first);
void promise(int fd);
void mark(int fd, enum outcome whole);
void note_epoll(int fd);
void note_pair(const int *fds, enum outcome whole);
void note_flags(int fd, long flags);

/* text.c */
size_t length(const char *text);
char *append(char *at, const char *end, const char *text);
char *append_number(char *at, const char *end, uint64_t number, unsigned base);
const char *after(const char *text, const char *prefix);
const char *base_name(const char *path);
bool same(const char *one, const char *other);
bool matches(const char *globs, const char *path);
void locate(int fd, const char *path, char *out, size_t size);

/* sites.c */
void record_site(uint64_t id, const struct call *call);
void record_stack(const struct call *call, int error);
void look_for_output(const struct call *call);

/* processes.c */
uint64_t next_child(void);
void add_pid(pid_t pid);
void enlist(void);
void follow_forks(void);
int reaped(int status);

/* programs.c */
#define LINEAGE_VARIABLE "BPFSEE_LINEAGE="
void report_arrival(void);

static inline bool is_transfer(enum function function) { return function <= F_COPY_FILE_RANGE; }
static inline bool is_read(enum function function) { return function <= F_RECVMSG; }
static inline bool is_copy(enum function function)
{
    return function >= F_SENDFILE && is_transfer(function);
}

/* A bit for each function. */
static inline uint64_t span(enum function first, enum function last)
{
    return (2ull << last) - (1ull << first);
}

static inline int fail_with(int error)
{
    errno = error;
    return -1;
}

/* The finaliser of SplitMix64, over a pair. */
static inline uint64_t mix(uint64_t one, uint64_t other)
{
    uint64_t bits = one * 0xd1342543de82ef95 + other + 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline long raw_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}
#define SIX(a, b, c, d, e, f, ...) (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)
#define KERNEL(name, ...) raw_syscall(SYS_##name, SIX(__VA_ARGS__, 0, 0, 0, 0, 0, 0))
/* One that is counted, so that a report of the program's system calls can say so. */
#define OWN(counter, ...) (ADD(state->totals.own_calls[counter], 1), KERNEL(__VA_ARGS__))

#pragma GCC visibility pop
