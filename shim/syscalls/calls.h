/* The threads and processes that are being counted. */
#pragma once

#include "counting.h"
#include "walk.h"

/* One process running one program: fork and exec each begin a new image. */
struct image {
    struct image_head head;
    struct buffer paths; /* as execve was given it, and without links; each ends in a NUL */
    struct layout layout;
    u32 threads;
};

struct thread {
    struct image *image;
    bool shares_rows; /* It has come too late for rows of its own. */
    bool is_counted;  /* Its present call is. */
    registers at_entry; /* for a walk of its stack */
    u64 waited_ns;      /* the supervisor's total, at its entry */
    u64 stack, descriptors[2], paths[2];
    char *next_program; /* the path of its last execve */
};

/* calls.c */
void begin_call(struct task *task);
void end_call(struct task *task, s64 result);
void end_last_call(struct task *task, bool is_let_go);
void put_open_call(struct task *task);
