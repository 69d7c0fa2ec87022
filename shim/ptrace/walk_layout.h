/* How bpfsee tells a supervisor where a process has its code. See walk.h. */

#define MAX_FRAMES 118
#define GENERATED_CODE (1ULL << 63)

/* In RULES_FD. `rules_at` is the offset there of its file's rows, from binaries/stack_rules.py. */
struct code_range {
    u64 start, end, vaddr, module, rules_at, rule_count;
};

/* The answer to a thread's number, on LAYOUTS_FD. */
struct layout_answer {
    u64 tid, number, ranges_at, range_count, file_size;
};

/* `code` is a module's number, and `address` the file's own. In code that is in no file, `code` is
 * GENERATED_CODE with the layout's number, and `address` the process's. */
struct frame {
    u64 code, address;
};
