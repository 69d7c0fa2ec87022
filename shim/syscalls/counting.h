/* The supervisor of `bpfsee syscalls`. It does in user space what bpf/syscalls.c does in the
 * kernel, and gives the same records. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "follow.h"
#include "exchange.h"
#include "machine.h"

struct buffer {
    char *bytes;
    size_t size, room;
};

/* Rows that begin with their key lie side by side in `rows`, so one write sends them all. */
struct table {
    struct buffer *rows;
    size_t key_size, row_size;
    u32 *slots; /* each a row's number, counted from 1 */
    size_t slot_count, row_count;
};

/* exchange.c */
extern struct settings settings;
extern struct statistics statistics;
extern struct buffer sections[SECTIONS];
void read_settings(void);
struct role *role_of(u64 what);
void put(enum section section, const void *record, size_t size);
void put_sized(enum section section, const void *head, size_t head_size, const void *rest,
               size_t size);
void send_answer(enum section end);

/* tables.c */
void append_bytes(struct buffer *buffer, const void *bytes, size_t size);
u64 hash_bytes(u64 seed, const void *bytes, size_t size);
void *find_row(struct table *table, const void *key, u64 most_rows); /* NULL if it is full */

/* subjects.c */
u64 argument_of(struct task *task, int number);
u64 name_descriptor(struct task *task, int fd);
u64 name_path(struct task *task, struct role *role, int which);
