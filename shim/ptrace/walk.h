/* Walks the stack of a stopped thread, by the same rules and code as bpf/stacks.h.
 *
 * When it meets code that may be new, it asks bpfsee for the process's layout and waits for the
 * answer, which bpfsee/binaries/layout_server.py gives. */
#pragma once

#include "follow.h"
#include "machine.h"
#include "walk_layout.h"

/* Keep one for each process. It starts as all zeros, and so again after an exec. */
struct layout {
    struct code_range *ranges;
    u64 range_count;
    u64 number;
    bool is_current; /* No file has been mapped since bpfsee was asked. */
};

struct stack {
    u32 depth;
    bool is_whole;
    bool lacks_layout; /* It may be cut because bpfsee didn't answer. */
    struct frame frames[MAX_FRAMES];
};

/* `saved` are the thread's registers. It may be blocked in the call at which they were taken. */
void walk_stack(struct task *task, registers *saved, struct layout *layout, struct stack *stack);
void copy_layout(struct layout *child, const struct layout *parent);
void clear_layout(struct layout *layout);

/* Call the first at each entry. If it returns true, call the second with the call's result. */
bool may_map_code(struct task *task);
void note_mapped_code(struct task *task, struct layout *layout, s64 result);
