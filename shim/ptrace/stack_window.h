/* What bpf/stack_window.h is to the BPF programs: how bpf/arch/ reads a stack in a supervisor. */
#pragma once

#include "follow.h"

#define WINDOW_BYTES 8192

/* A copy of a part of the stack. One read of it serves most walks. */
struct stack_window {
    u64 start, bytes;
    u64 words[WINDOW_BYTES / 8];
};

static inline u64 lone_word(u64 address, void *task)
{
    u64 word = 0;
    read_memory(task, address, &word, sizeof word);
    return word;
}

static inline u64 stack_word(struct stack_window *w, u64 address, void *task)
{
    if (address % 8)
        return 0;
    if (address - w->start >= w->bytes) {
        w->start = address;
        w->bytes = read_memory(task, address, w->words, sizeof w->words);
    }
    return w->bytes ? w->words[(address - w->start) / 8] : 0;
}
