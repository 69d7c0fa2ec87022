/* What the supervisor of `bpfsee syscalls` and bpfsee/engines/ptrace/ pass each other. */

/* The exchange file begins with this and the table of roles. */
struct settings {
    u64 slower_than_ns, max_rows, max_stacks;
    u64 least_kept_ns[2]; /* for work, and for idle waits; these are read again at each request */
    bool is_chosen_only, is_timed, has_histograms, only_failed;
    bool by_image, by_thread, by_fd, by_path;
    bool has_stacks, lists_slow, walks_stacks;
    u8 unused[5];
};

/* The supervisor answers a request with a `struct answer`, once it has put the sections into the
 * exchange file, after the settings. It also sends a single byte when no thread is left. */
enum request {
    REQUEST_NEWS,   /* the sections that only ever bring new records */
    REQUEST_REPORT, /* all sections */
    REQUEST_LAST    /* all sections, after which nothing is counted any more */
};

enum section {
    SECTION_NAMES,      /* a u64 size before each name */
    SECTION_STACKS,     /* a u64 size before each `struct stack_head` and its frames */
    SECTION_IMAGES,     /* a u64 size before each `struct image_head` and its two paths */
    SECTION_THREADS,    /* the `struct thread_record` of each that has ended */
    SECTION_TROUBLES,   /* a `struct thread_record` for each */
    SECTION_SLOW_CALLS, /* `struct slow_call` */
    SECTION_COUNTS,     /* From here on, a section has everything so far. */
    SECTION_TRAFFIC,
    SECTION_PATHS,
    SECTION_OPEN_CALLS,
    SECTION_LIVING, /* for each thread, the `struct thread_record` of its process */
    SECTIONS
};

struct statistics {
    u64 calls, stops;
    u64 quick_calls, quick_ns; /* Such calls take little but the stop that ends them. */
    u64 hook_ns;               /* spent on naming and walking */
    u64 unsplit_calls, unsent_slow_calls, unstored_stacks, unguided_stacks;
    u64 merged_threads, merged_subjects, short_timed_calls;
};

struct answer {
    u64 sizes[SECTIONS];
    u64 error; /* from writing the file */
    struct statistics statistics;
};

/* An image is one process running one program. It is sent again if it ends under another name. */
struct image_head {
    u32 number, pid;
    char comm[16];
};

struct stack_head {
    u64 key, is_whole;
};

struct thread_record {
    u32 tid, trouble;
    char comm[16];
};

struct count_row {
    struct row_key key;
    struct total total;
};

struct traffic_row {
    struct traffic_key key;
    struct traffic traffic;
};

struct path_row {
    struct path_key key;
    u64 calls;
};

struct open_call {
    u64 what, stack, ns, descriptors[2];
    u32 image, pid, tid, unused;
};
