/* Counts calls and bytes for each descriptor. */

#include "descriptor_names.h"

#define MAX_MESSAGES 1024

BPF_F_TABLE("hash", struct traffic_key, struct traffic, traffic, BY_FD ? MAX_ROWS : 1,
            BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", struct traffic_key, struct traffic, other_traffic, BY_FD ? MAX_PROCESSES : 1,
            BPF_F_NO_PREALLOC);

static __always_inline bool has_flag(struct role *role, struct pt_regs *regs, u64 what)
{
    return role->flags_argument && argument_of(regs, what, role->flags_argument) & role->flag;
}

static __always_inline void name_arguments(struct call *call, void *task, int program)
{
    struct pt_regs *regs = registers_of(task);
    struct role *role = role_of(call->what);
    call->descriptors[0] = call->descriptors[1] = 0;
    if (!role || !role->descriptor)
        return;
    if (role->kind == KIND_IF_FLAG && !has_flag(role, regs, call->what))
        return;
    if (role->kind == KIND_UNLESS_FLAG && has_flag(role, regs, call->what))
        return;
    u32 fd = argument_of(regs, call->what, role->descriptor);
    call->descriptors[0] = name_descriptor(task, fd, program);
    if (role->destination) {
        fd = argument_of(regs, call->what, role->destination);
        call->descriptors[1] = name_descriptor(task, fd, program);
    }
}

/* For a call that began a while ago. After a close, the number may stand for another file. */
static __always_inline void name_arguments_late(struct call *call, void *task, int program)
{
    struct role *role = role_of(call->what);
    call->descriptors[0] = call->descriptors[1] = 0;
    if (role && role->kind != KIND_CLOSES)
        name_arguments(call, task, program);
}

struct messages {
    u64 length_at;
    u64 stride;
    u64 bytes;
};

int add_message(void *index)
{
    struct messages *m = callback_context();
    u32 length = 0;
    bpf_probe_read_user(&length, sizeof length, (void *)m->length_at);
    m->bytes += length;
    m->length_at += m->stride;
    return 0;
}

/* Names what the call has opened or connected, and gives the bytes that it moved. */
static __always_inline s64 name_result(struct call *call, s64 result)
{
    struct role *role = role_of(call->what);
    if (!role)
        return NO_TRANSFER;
    void *task = bpf_get_current_task_btf();
    struct pt_regs *regs = registers_of(task);
    if (role->kind == KIND_ADDRESSES || (role->kind == KIND_OPENS && result >= 0)) {
        u32 fd = role->descriptor ? argument_of(regs, call->what, role->descriptor) : result;
        call->descriptors[0] = name_descriptor(task, fd, PROGRAM_LEAVE);
    }
    if (result < 0 || has_flag(role, regs, call->what)) /* a peek moves nothing */
        return NO_TRANSFER;
    if (role->kind != KIND_READS_MANY && role->kind != KIND_WRITES_MANY)
        return result;
    /* A `struct mmsghdr` has eight words, and the last is its length. */
    u64 word = pointer_size_of(call->what);
    struct messages m = {argument_of(regs, call->what, 2) + 7 * word, 8 * word, 0};
    bpf_loop(result < MAX_MESSAGES ? result : MAX_MESSAGES, CALLBACK(add_message), &m, 0);
    return m.bytes;
}

static __always_inline void count_traffic(u32 image, u64 descriptor, u64 ns, bool reads,
                                          bool writes, u64 bytes)
{
    struct traffic_key key = {image, 0, descriptor};
    struct traffic *row = traffic.lookup(&key);
    if (!row) {
        struct traffic empty = {};
        traffic.insert(&key, &empty);
        row = traffic.lookup(&key);
        if (!row) {
            key.subject = OTHER_SUBJECTS;
            other_traffic.insert(&key, &empty);
            row = other_traffic.lookup(&key);
        }
    }
    if (!row) {
        lose(LOSS_ROW);
        return;
    }
    add(row->calls, 1);
    if (TIMING) {
        add(row->ns, ns);
        raise_to(&row->max_ns, ns);
    }
    if (reads) {
        add(row->reads, 1);
        add(row->read_bytes, bytes);
    } else if (writes) {
        add(row->writes, 1);
        add(row->written_bytes, bytes);
    }
}

static __always_inline void count_descriptors(struct call *call, u32 image, u64 ns, s64 bytes)
{
    struct role *role = role_of(call->what);
    if (!role)
        return;
    u8 kind = bytes == NO_TRANSFER ? KIND_USES : role->kind;
    bool reads = kind == KIND_READS || kind == KIND_READS_MANY;
    bool writes = kind == KIND_WRITES || kind == KIND_WRITES_MANY;
    if (call->descriptors[0])
        count_traffic(image, call->descriptors[0], ns, reads, writes, bytes);
    if (call->descriptors[1]) /* a copy's destination */
        count_traffic(image, call->descriptors[1], ns, false, reads, bytes);
}
