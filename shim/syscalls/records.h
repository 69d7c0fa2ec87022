/* What both engines of `bpfsee syscalls` are told, and the records that they give back.
 * bpf/syscalls.c and the supervisor include this file, and Python reads its layouts. */

/* A `what` packs a call into one number. From the lowest bit up, it holds the call's number, its
 * variant (see `identify_call`), its error, whether it was slow, and its histogram bar. */
#define VARIANT_SHIFT 32
#define ERROR_SHIFT 40
#define SLOW_SHIFT 55
#define BAR_SHIFT 56
#define BLOCKED 0x7fff /* This stands in place of an error if the call never returned. */

/* A subject is a file, socket or path. Records refer to it by a key, and its name is sent once. */
#define OTHER_SUBJECTS 1     /* This key stands for all that there was no room for. */
#define UNREADABLE_SUBJECT 5 /* This key stands for all that could not be read. */
#define KEY_MARK 2           /* Every other key has this bit. */

#define MAX_PATH 4096
#define UNIX_PATH_SPACE 112
#define MAX_PASSING 40000 /* Sockets and pipes past this many share names. */
#define ANY_PORT 0xffff   /* A shared name has this in place of the client's port. */
#define FIRST_EPHEMERAL_PORT 32768
#define MOST_PAST_THREADS 10000 /* Ended threads past this many share rows. */
#define SLOW_BACKLOG 256 /* Past this many unread slow calls, only the slowest are sent. */

/* What a call does with its descriptor. */
enum kind {
    KIND_USES,
    KIND_READS, /* With its flag, it only peeks. */
    KIND_WRITES,
    KIND_READS_MANY, /* Its result counts messages, not bytes. */
    KIND_WRITES_MANY,
    KIND_OPENS,     /* Its result is the descriptor. */
    KIND_ADDRESSES, /* It changes a socket's name. */
    KIND_IF_FLAG,
    KIND_UNLESS_FLAG,
    KIND_CLOSES
};

enum path_kind {
    PATH_PLAIN,
    PATH_OF_SOCKET, /* It is inside a socket address, whose length is the next argument. */
    PATH_OF_PROGRAM, /* The call replaces the memory that holds the path. */
    PATH_OF_FOLDER   /* The call changes the folder that the path is relative to. */
};

/* What an engine must know of one system call. Arguments are numbered from 1, and 0 means none. */
struct role {
    u8 is_chosen;
    u8 is_fork;
    u8 is_sigreturn;
    u8 is_idle_wait;
    u8 kind;
    u8 descriptor;
    u8 destination; /* of a call that copies from `descriptor` */
    u8 flags_argument;
    u32 flag;
    u8 paths[2];
    u8 folders[2]; /* the descriptor that each path is relative to */
    u32 path_kind;
};

struct row_key {
    u32 image;
    u32 tid;
    u64 what;
    u64 stack;
};

struct total {
    u64 calls;
    u64 ns;
    u64 max_ns;
};

struct traffic_key {
    u32 image;
    u32 unused;
    u64 subject;
};

struct traffic {
    u64 calls, reads, writes, read_bytes, written_bytes, ns, max_ns;
};

struct path_key {
    u32 image;
    u32 unused;
    u64 what; /* with the error only */
    u64 subject;
};

struct slow_call {
    u64 what;
    u64 began_ns;
    u64 ns;
    u64 arguments[6];
    s64 result;
    u64 stack;
    u64 subjects[2];
    u32 image, pid, tid;
    u32 has_result; /* It has none if a signal interrupted it. */
    u8 comm[16];
};

/* What the text of a name holds. */
enum form {
    FORM_COMPONENTS, /* a path's components, innermost first, each with a NUL */
    FORM_SOCKET,     /* a Unix socket's address, and at UNIX_PATH_SPACE its peer's */
    FORM_PATHLESS,   /* the name of a file system and a label, each with a NUL */
    FORM_PATH,       /* a path as the program gave it; a relative one has a `folder` */
    FORM_LINK        /* the target of a link in /proc */
};

struct endpoints {
    u8 address[16], peer_address[16];
    u16 port, peer_port;
    u16 family, type, protocol;
    u16 is_listening;
    u32 unused;
};

/* A name is this, followed by its text. */
struct name_head {
    u64 key;
    u64 inode; /* 0 where many share the name */
    u64 folder;
    u32 form;
    u32 length;      /* of the text, or of a Unix socket's address */
    u32 peer_length; /* of its peer's address */
    u32 is_cut;
    struct endpoints endpoints;
};

/* A program never sees these. The kernel restarts the call, or makes it fail with EINTR. */
#define ERESTARTSYS 512
#define ERESTARTNOINTR 513
#define ERESTARTNOHAND 514
#define ERESTART_RESTARTBLOCK 516

static __always_inline bool is_restart(u64 error)
{
    return (error >= ERESTARTSYS && error <= ERESTARTNOHAND) || error == ERESTART_RESTARTBLOCK;
}

static __always_inline u64 stir(u64 key, u64 value)
{
    key = (key ^ value) * 0x9e3779b97f4a7c15;
    return key ^ key >> 29;
}

/* Takes the client's port out of a connection's name, so that many connections share the name. */
static __always_inline void drop_clients_port(struct endpoints *e, bool is_server)
{
    if (e->is_listening)
        return;
    if (is_server && e->peer_port)
        e->peer_port = ANY_PORT;
    else if (!is_server && e->port)
        e->port = ANY_PORT;
}
