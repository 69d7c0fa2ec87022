/* Finds out what a descriptor is at this moment.
 *
 * A descriptor's key is a hash of what makes its name. The name itself is sent to bpfsee once. */

#include "syscall_facts.h"

#define MAX_COMPONENT 256
#define MAX_STEPS 2200 /* a component takes two bytes or more, and a mount none */
#define STEPS_A_CALL 4
#define RECENT_NAMES 4096
#define NAMES_MANY (BY_FD || BY_PATH || LISTS_SLOW) /* Otherwise only blocked calls get names. */

#define PIPEFS_MAGIC 0x50495045
#define SOCKFS_MAGIC 0x534f434b
#define AF_UNIX 1
#define AF_INET 2
#define AF_INET6 10
#define SOCK_STREAM 1
#define TCP_LISTEN 10

struct name {
    struct name_head head;
    char text[MAX_PATH + MAX_COMPONENT];
};

struct naming {
    u64 passing; /* sockets and pipes that got a name of their own */
    u64 merged;  /* calls on those that came too late for one */
};

BPF_F_TABLE("hash", u64, u8, named, NAMES_MANY ? MAX_ROWS : 1 << 14, BPF_F_NO_PREALLOC);
BPF_ARRAY(recently_named, u64, RECENT_NAMES);
BPF_F_TABLE("array", int, struct naming, naming, 1, BPF_F_MMAPABLE);
BPF_PERCPU_ARRAY(name_space, struct name, PROGRAMS);
BPF_RINGBUF_OUTPUT(names, NAMES_MANY ? 2048 : 64);

/* A read costs the same for a word as for a few, so neighbouring members are read together. */
#define read_span(words, base, one, other)                                              \
    enum { words##_start = (one) < (other) ? (one) : (other) };                         \
    u64 words[((one) + (other) - 2 * words##_start) / 8 + 1];                           \
    bpf_probe_read_kernel(words, sizeof words, (char *)(base) + words##_start)
#define in_span(type, words, offset)                                                    \
    ({                                                                                  \
        _Static_assert((offset) >= words##_start &&                                     \
                           (offset) - words##_start + sizeof(type) <= sizeof words,     \
                       "this kernel has moved a member out of its span");               \
        *(type *)((char *)words + ((offset) - words##_start));                          \
    })

#define MOUNT_ROOT (mount__mnt + vfsmount__mnt_root)
#define NAME_HASH (dentry__d_name + qstr__hash_len)

/* A way up from a file to the root of its mount namespace. */
struct climb {
    u64 dentry, mount;
    u64 root, mount_point, outer_mount; /* the mount's */
    u64 key;
    u64 is_done;
    struct name *name; /* to fill in */
};

static __always_inline void enter_mount(struct climb *at, u64 mount)
{
    read_span(words, mount, mount__mnt_parent, MOUNT_ROOT);
    at->mount = mount;
    at->root = in_span(u64, words, MOUNT_ROOT);
    at->mount_point = in_span(u64, words, mount__mnt_mountpoint);
    at->outer_mount = in_span(u64, words, mount__mnt_parent);
}

/* Moves to the parent folder, or out of a mount. Gives the component that was left, if any.
 * The kernel keeps a hash of each, so the key takes no text. */
static __always_inline u64 step_up(struct climb *at)
{
    u64 dentry = at->dentry;
    if (dentry == at->root) {
        at->is_done = at->outer_mount == at->mount;
        at->dentry = at->mount_point;
        if (!at->is_done)
            enter_mount(at, at->outer_mount);
        return 0;
    }
    read_span(words, dentry, dentry__d_parent, NAME_HASH);
    at->dentry = in_span(u64, words, dentry__d_parent);
    at->key = stir(at->key, in_span(u64, words, NAME_HASH));
    at->is_done = at->dentry == dentry;
    return at->is_done ? 0 : dentry;
}

int hash_components(void *index)
{
    struct climb *at = callback_context();
#pragma unroll
    for (int step = 0; step < STEPS_A_CALL; step++) {
        step_up(at);
        if (at->is_done)
            return 1;
    }
    return 0;
}

static __always_inline bool append(struct name *name, void *text)
{
    u64 length = name->head.length;
    if (length >= MAX_PATH) {
        name->head.is_cut = true;
        return false;
    }
    long copied = bpf_probe_read_kernel_str(name->text + length, MAX_COMPONENT, text);
    name->head.length = length + (copied > 0 ? copied : 0);
    return true;
}

static __always_inline void *text_of(u64 dentry)
{
    return kernel_field(void *, dentry, dentry__d_name + qstr__name);
}

int copy_component(void *index)
{
    struct climb *at = callback_context();
    u64 dentry = step_up(at);
    if (dentry && !append(at->name, text_of(dentry)))
        return 1;
    if (at->is_done)
        return 1;
    return 0;
}

static __always_inline u64 key_of_socket(struct name_head *head)
{
    u64 key = stir(FORM_SOCKET, head->inode), *words = (u64 *)&head->endpoints;
    in_order();
#pragma unroll
    for (int at = 0; at < sizeof head->endpoints / sizeof *words; at++)
        key = stir(key, words[at]);
    return key;
}

static __always_inline void read_endpoints(struct endpoints *e, char *sock)
{
    read_span(common, sock, sock_common__skc_daddr, sock_common__skc_state);
    read_span(kind, sock, sock__sk_type, sock__sk_protocol);
    e->family = in_span(u16, common, sock_common__skc_family);
    e->type = in_span(u16, kind, sock__sk_type);
    e->protocol = in_span(u16, kind, sock__sk_protocol);
    e->is_listening = in_span(u8, common, sock_common__skc_state) == TCP_LISTEN;
    if (e->family == AF_INET) {
        *(u32 *)e->address = in_span(u32, common, sock_common__skc_rcv_saddr);
        *(u32 *)e->peer_address = in_span(u32, common, sock_common__skc_daddr);
    } else if (e->family == AF_INET6) {
        bpf_probe_read_kernel(e->address, 16, sock + sock_common__skc_v6_rcv_saddr);
        bpf_probe_read_kernel(e->peer_address, 16, sock + sock_common__skc_v6_daddr);
    } else {
        return;
    }
    e->port = __builtin_bswap16(kernel_field(u16, sock, inet_sock__inet_sport));
    e->peer_port = __builtin_bswap16(in_span(u16, common, sock_common__skc_dport));
}

static __always_inline u32 copy_unix_address(char *to, char *address)
{
    u64 length = kernel_field(u32, address, unix_address__len) - sizeof(u16);
    opaque(length);
    if (length > UNIX_PATH_SPACE)
        return 0;
    bpf_probe_read_kernel(to, length, address + unix_address__name + sizeof(u16));
    return length;
}

static __always_inline bool is_named(u64 key)
{
    int slot = (key >> 32) % RECENT_NAMES;
    u64 *recent = recently_named.lookup(&slot);
    if (recent && *recent == key)
        return true;
    if (!recent || !named.lookup(&key))
        return false;
    *recent = key;
    return true;
}

/* Servers go through sockets and pipes without end. Past a limit, new ones lose their inode and
 * their client's port, and so share rows. */
static __always_inline bool must_merge(u64 key)
{
    int first = 0;
    struct naming *counts = naming.lookup(&first);
    if (!counts || counts->passing < MAX_PASSING || is_named(key | KEY_MARK))
        return false;
    add(counts->merged, 1);
    return true;
}

static __always_inline u64 describe_socket(struct name *name, void *file)
{
    struct name_head *head = &name->head;
    struct endpoints *e = &head->endpoints;
    void *sock = kernel_field(void *, kernel_field(void *, file, file__private_data), socket__sk);
    read_endpoints(e, sock);
    u64 paths = 0;
    if (e->family == AF_UNIX) {
        void *peer = kernel_field(void *, sock, unix_sock__peer);
        char *own = kernel_field(char *, sock, unix_sock__addr);
        char *theirs = peer ? kernel_field(char *, peer, unix_sock__addr) : NULL;
        if (own || theirs) {
            u64 *words = (u64 *)name->text;
            __builtin_memset(words, 0, 2 * UNIX_PATH_SPACE);
            head->length = own ? copy_unix_address(name->text, own) : 0;
            if (theirs)
                head->peer_length = copy_unix_address(name->text + UNIX_PATH_SPACE, theirs);
#pragma unroll
            for (int at = 0; at < 2 * UNIX_PATH_SPACE / sizeof *words; at++)
                paths = stir(paths, words[at]);
        }
    }
    u64 key = key_of_socket(head) ^ paths;
    if (!must_merge(key))
        return key;
    head->inode = 0;
    /* An accepted socket has its listener's backlog. */
    drop_clients_port(e, kernel_field(u32, sock, sock__sk_max_ack_backlog) ||
                             (e->type != SOCK_STREAM && e->port && e->port < FIRST_EPHEMERAL_PORT));
    return key_of_socket(head) ^ paths;
}

static __always_inline u64 key_of_pipe(struct name_head *head)
{
    if (must_merge(stir(PIPEFS_MAGIC, head->inode)))
        head->inode = 0;
    return stir(PIPEFS_MAGIC, head->inode);
}

/* Eventfds, timerfds and many more share one inode, and differ by a short label. */
static __always_inline u64 hash_label(u64 dentry)
{
    u64 words[3] = {};
    bpf_probe_read_kernel_str(words, sizeof words, text_of(dentry));
    return stir(stir(stir(0, words[0]), words[1]), words[2]);
}

/* Returns whether the caller is the first to meet this key, and so must send its name. */
static __always_inline bool claim_name(u64 key)
{
    u8 present = true;
    return !named.insert(&key, &present);
}

static __always_inline u64 key_if_named(u64 key)
{
    return named.lookup(&key) ? key : OTHER_SUBJECTS;
}

/* Sends a name with `length` bytes of its text, and returns the key to count under. */
static __always_inline u64 send_name(struct name *name, u64 length)
{
    u64 key = name->head.key;
    opaque(length);
    if (length <= sizeof name->text &&
        !names.ringbuf_output(name, sizeof name->head + length, BPF_RB_NO_WAKEUP))
        return key;
    named.delete(&key);
    return OTHER_SUBJECTS;
}

static __always_inline void *file_of(void *task, u32 fd)
{
    void *files = typed_field(void *, task, task_struct__files);
    void *table = typed_field(void *, files, files_struct__fdt);
    if (fd >= typed_field(u32, table, fdtable__max_fds))
        return NULL;
    return kernel_field(void *, typed_field(void *, table, fdtable__fd), 8 * (u64)fd);
}

/* Returns the key of what is at `place`, a `struct path`. Without `file`, only what is in a
 * folder is named, which takes much less of the 512 bytes of stack that all callbacks share. */
static __always_inline u64 name_file(void *file, void *place, struct name *name)
{
    struct name_head *head = &name->head;
    __builtin_memset(head, 0, sizeof *head);
    read_span(path, place, path__mnt, path__dentry);
    u64 dentry = in_span(u64, path, path__dentry);
    u64 mount = in_span(u64, path, path__mnt) - mount__mnt;
    struct climb at = {.dentry = dentry, .key = stir(FORM_COMPONENTS, dentry), .name = name};
    enter_mount(&at, mount);
    bool is_root = dentry == at.root;

    u64 key;
    void *super = NULL;
    if (step_up(&at) || is_root) {
        head->form = FORM_COMPONENTS;
        if (!at.is_done)
            bpf_loop(MAX_STEPS / STEPS_A_CALL, CALLBACK(hash_components), &at, 0);
        key = at.key;
    } else if (!file) {
        return 0;
    } else { /* it is in no folder */
        super = kernel_field(void *, dentry, dentry__d_sb);
        u64 magic = kernel_field(u64, super, super_block__s_magic);
        head->inode = kernel_field(u64, kernel_field(void *, file, file__f_inode), inode__i_ino);
        head->form = magic == SOCKFS_MAGIC ? FORM_SOCKET : FORM_PATHLESS;
        if (head->form == FORM_SOCKET)
            key = describe_socket(name, file);
        else if (magic == PIPEFS_MAGIC)
            key = key_of_pipe(head);
        else
            key = stir(stir(magic, head->inode), hash_label(dentry));
    }
    key = head->key = key | KEY_MARK;
    if (is_named(key))
        return key;
    if (!claim_name(key))
        return key_if_named(key);

    u64 length = 2 * UNIX_PATH_SPACE;
    if (head->form == FORM_COMPONENTS) {
        at.dentry = dentry;
        enter_mount(&at, mount);
        bpf_loop(MAX_STEPS, CALLBACK(copy_component), &at, 0);
        length = head->length;
    } else if (head->form == FORM_PATHLESS) {
        void *type = kernel_field(void *, super, super_block__s_type);
        append(name, kernel_field(void *, type, file_system_type__name));
        append(name, text_of(dentry));
        length = head->length;
    }
    int first = 0;
    struct naming *counts = naming.lookup(&first);
    if (counts && head->inode)
        add(counts->passing, 1);
    return send_name(name, length);
}

/* Returns the key of what descriptor `fd` is now, or 0 if it isn't open. */
static __always_inline u64 name_descriptor(void *task, u32 fd, int program)
{
    struct name *name = name_space.lookup(&program);
    char *file = file_of(task, fd);
    return name && file ? name_file(file, file + file__f_path, name) : 0;
}
