/* How bpfsee tells a supervisor where a process has its code. See walk.h. */

#define MAX_FRAMES 118
#define GENERATED_CODE (1ULL << 63)
#define NO_RULES_YET (1ULL << 63)

/* In RULES_FD. `rules_at` is the offset there of its file's rows, from binaries/stack_rules.py.
 * Those take a while to make, so it is NO_RULES_YET until a walk has needed them. */
struct code_range {
    u64 start, end, vaddr, module, rules_at, rule_count;
};

/* These two go over LAYOUTS_FD. The file that holds `pc` gets its rules. */
struct layout_request {
    u64 tid, pc;
};

struct layout_answer {
    u64 number, ranges_at, range_count, file_size;
};

/* `code` is a module's number, and `address` the file's own. In code that is in no file, `code` is
 * GENERATED_CODE with the layout's number, and `address` the process's. */
struct frame {
    u64 code, address;
};
