/* The file that bpfsee and every faulted process map: the plan goes in, and counts come out.
 * bpfsee/faults/layout.py reads this header. */
#pragma once

#include <stdint.h>

/* A site's ID and a seed's dice depend on these numbers, so new functions go at the end. */
enum function {
    F_READ, F_PREAD, F_RECV, F_RECVFROM, F_READV, F_PREADV, F_RECVMSG,
    F_WRITE, F_PWRITE, F_SEND, F_SENDTO, F_WRITEV, F_PWRITEV, F_SENDMSG,
    F_SENDFILE, F_SPLICE, F_COPY_FILE_RANGE,
    F_OPEN, F_CLOSE, F_FSYNC, F_RENAME, F_CONNECT, F_ACCEPT,
    F_FOPEN, F_FREAD, F_FWRITE, F_FFLUSH, F_FCLOSE,
    F_MALLOC, F_CALLOC, F_REALLOC, F_POSIX_MEMALIGN, F_ALIGNED_ALLOC, F_MEMALIGN, F_VALLOC,
    F_FORK, F_EXEC, F_POSIX_SPAWN, F_PTHREAD_CREATE,
    F_QSORT, F_CLOCK_GETTIME, F_GETTIMEOFDAY, F_TIME, F_RAND, F_LIBM, F_MEMCPY,
    F_MMAP, F_FTRUNCATE, F_FALLOCATE, F_STAT, F_LSEEK, F_UNLINK, F_MKDIR, F_GETDENTS,
    F_SOCKET, F_BIND, F_PIPE, F_DUP, F_WAITPID, F_POLL, F_EPOLL_WAIT, F_NANOSLEEP,
    F_BOOKKEEPING, /* calls that are never faulted, but change what a descriptor is */
    F_NAMED,       /* the first of the system calls in plan.named */
    FUNCTIONS = F_NAMED + 8
};

/* What became of a call. From ONE_BYTE on, these are the reasons to leave a transfer whole. */
enum outcome {
    PASSED, SHORTENED, FAILED, SURPRISED,
    ONE_BYTE, LESS_THERE, DATAGRAM, EVENT_FD, DEVICE, TERMINAL, PSEUDO_FILE, ATOMIC_WRITE,
    PIPE_SIZE, PIPE_WORD, SELF_PIPE, WAITALL, PEEKED, EDGE_TRIGGERED, HUNG_UP, DIRECT_IO,
    ANCILLARY, UNKNOWN_FD, OTHER_PATH, OUTCOMES
};

enum quirk {
    JUNK_MEMORY = 1, MOVING_REALLOC = 2, UNSTABLE_QSORT = 4, UNEVEN_CLOCK = 8, EXTREME_RAND = 16,
    INEXACT_MATH = 32, MEMCPY_OVERLAP = 64
};

enum option {
    ALL_FDS = 1,
    SMALL_PIPE_WRITES = 2,
    SURVEY = 4,        /* Record every site. */
    TRIAL = 8,         /* Leave no core, and die with bpfsee. */
    FIND_OUTPUT = 16,  /* Record the first write to a full stdout. */
    UNCOUNTED = 32,    /* Only the rules at sites matter, so other calls can pass at once. */
    ONE_CALL = 64,     /* There is just one rule, for one call. */
    SUPERVISE = 128,   /* Programs that the shim can't reach are run under the supervisor. */
    DEBUG = 256        /* Wait for a debugger at the first fault. */
};

/* What decides which faults fit a call. Calls from one stack that differ in these are two sites. */
enum trait {
    ON_FILE = 1, ON_PIPE = 2, ON_SOCKET = 4, ON_STDERR = 8, CAN_SHORTEN = 16, FOR_WRITING = 32,
    CANNOT_FAIL = 64,
    LIBCS_OWN = 128 /* libc reads a file for its own needs, such as /etc/passwd. */
};

enum own_call {
    OWN_FSTAT, OWN_FSTATFS, OWN_FCNTL, OWN_GETSOCKOPT, OWN_IOCTL, OWN_POLL, OWN_KILL, OWN_MADVISE,
    OWN_CALLS
};

/* Why faults couldn't reach a part of a process. */
enum blind_spot {
    SANDBOX, LIBC_UNCHANGED, OWN_ALLOCATOR, PLUGIN_ALLOCATOR, PLUGIN_CONSTRUCTOR, SYSTEM_CALLS_ONLY,
    NO_PTRACE, NO_RIGHTS, NO_DEBUGGER, BLIND_SPOTS
};

enum limit {
    MAX_GROUPS = 256, MAX_RULES = 4096, MAX_SITES = 32768, MAX_STACKS = 4, MAX_PIDS = 16384,
    MAX_STARTS = 256, MAX_PROGRAMS = 128, MAX_EXITS = 64, MAX_LIBC_CALLS = 254, SHARDS = 4,
    MAX_NAMED = FUNCTIONS - F_NAMED, GLOBS_SIZE = 4096, STACK_TEXT = 8192, NAME_SIZE = 244
};

#define ALWAYS (1ull << 32) /* A chance is a share of this. */

/* Fault the calls numbered `first` to `last`: fail them if `error` is set, else cut them. */
struct rule {
    uint64_t first, last, chance;
    uint32_t error, size;
    uint64_t fired;
};

/* The rules of one site, or of one function if `site` is 0. */
struct group {
    uint64_t site, last, hits, owner;
    uint32_t function, first_rule, rules, has_stack;
};

struct plan {
    uint64_t size; /* of struct state */
    uint64_t seed, short_chance, log_capacity;
    uint64_t shortened; /* a bit for each function */
    uint32_t quirks, options, groups, named_count;
    uint32_t named[MAX_NAMED]; /* the numbers of system calls that are failed by name */
    int32_t parent;            /* bpfsee's PID */
    uint8_t watched[FUNCTIONS];
    char paths[GLOBS_SIZE], processes[GLOBS_SIZE], skipped_processes[GLOBS_SIZE]; /* a\0b\0\0 */
};

struct totals {
    uint64_t child_signals; /* a bit for each signal that a reaped child died of */
    uint64_t logged, log_holes, own_calls[OWN_CALLS];
    uint64_t exits[MAX_EXITS]; /* the set of places that called exit */
    uint32_t over;             /* bpfsee has reported, so faults stop. */
    uint32_t doomed;           /* bpfsee is killing the run's processes. */
    uint32_t any_fired, blind_spots[BLIND_SPOTS];
    uint32_t command_loaded, images, supervised_images, programs_dropped;
    uint32_t pids, pids_dropped, forks_under_way;
    uint32_t starts_unrecorded, stacks, deaths, sites, sites_dropped, partly_junked, output_found;
    uint32_t awaits_debugger; /* The thread of the first stack waits while this is set. */
    uint64_t release_address; /* of the byte that the debugger sets to make it trap */
};

/* A program that was started, and that neither the shim nor the supervisor has reached yet. */
struct start {
    uint64_t lineage;
    uint32_t passed_on; /* A descendant was reached. */
    char path[NAME_SIZE];
};

/* An executable that ran, and the link or script that it was run as. */
struct program {
    uint64_t key;
    uint32_t unsupervised; /* It was faulted by the shim alone. */
    char path[NAME_SIZE], started_as[NAME_SIZE];
};

/* Where a fault struck, or where a thread got a fatal signal afterwards. */
struct recorded_stack {
    uint32_t function, error, signal;
    int32_t fd, pid, tid;
    char subject[1024];    /* the call's file */
    char text[STACK_TEXT]; /* for each frame: a hex offset, a space, the module and a NUL */
};

struct site {
    uint64_t id, hits, largest;
    uint64_t interruptible; /* the first call that was found to be open to EINTR, or 0 */
    uint32_t function, traits;
};

struct event {
    uint64_t lineage, ordinal, asked, given;
    int32_t fd;
    uint16_t function, outcome; /* For FAILED, `given` is the errno. */
    char program[16];
};

/* Where libc calls its own I/O functions. The first process finds that out for the others. */
struct libc_calls {
    uint32_t key, count;
    uint32_t offsets[MAX_LIBC_CALLS];
};

struct state {
    struct plan plan;
    struct totals totals;
    struct libc_calls libc_calls;
    struct group groups[MAX_GROUPS];
    uint64_t counts[SHARDS][FUNCTIONS][OUTCOMES];
    struct rule rules[MAX_RULES];
    struct start starts[MAX_STARTS];
    struct program programs[MAX_PROGRAMS];
    struct recorded_stack stacks[MAX_STACKS], deaths[MAX_STACKS];
    int32_t pids[MAX_PIDS];
    struct site sites[MAX_SITES];
    uint32_t site_index[2 * MAX_SITES];
    struct event log[];
};
