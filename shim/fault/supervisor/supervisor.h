/* The fault supervisor applies the rules to the system calls that the shim can't reach: those of
 * static, musl and Go programs, and those that a program makes with an instruction of its own. */
#pragma once

#include "rules.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "walk.h"

#define MAX_NUMBERED_FDS 1024

struct code_mapping {
    uintptr_t start, end;
    char *path;
    enum { OTHER_CODE, EXECUTABLE, LOADER, LIBC, SHIM } owner;
};

struct supervised_process {
    struct faulted_process faulted;
    unsigned threads;
    int pidfd;
    bool chosen, is_go, has_shim, has_fired;
    uint64_t inherited_lineage; /* the one in its environment */
    uintptr_t entry, first_sp;  /* `first_sp` is 0 once musl's loader has started the program. */
    struct layout layout;
    struct code_mapping *mappings;
    size_t mapping_count;
    struct kernel_action actions[NSIG];

    /* Goroutines move between threads, so all threads of a Go program count as one, and each of
     * its files has dice of its own. */
    struct faulted_thread all_goroutines;
    struct file_dice { uint64_t lineage, transfers[2]; } files[MAX_NUMBERED_FDS];
};

struct supervised_thread {
    struct supervised_process *process;
    struct faulted_thread faulted;
    struct call call;
    int late_error;                   /* to be given once the call has returned */
    uintptr_t restart_pc, restart_sp; /* of a call that a signal has interrupted */
};

/* tracee.c */
extern struct task *stopped;
extern struct supervised_process *process;
void attend_to(struct task *task);
void close_borrowed(void);
bool write_memory(uintptr_t address, const void *from, size_t size);
char *read_whole(const char *name, size_t *size); /* a file of the thread's in /proc */
const struct code_mapping *mapping_at(uintptr_t address);
void forget_mappings(struct supervised_process *process);

/* sparing.c */
bool is_spared(enum function function);

/* main.c */
extern char shim_path[];
enum function function_named(long number); /* FUNCTIONS if the plan doesn't name it */
void hide_shim(char *environment, size_t size);
