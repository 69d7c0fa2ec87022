/* Maps the shared arena, and hands out its chunks. */
#include "record.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define SHARE_OF_ADDRESS_LIMIT 8 /* under `ulimit -v`, an eighth is mapped */
#define LEAST_CHUNKS 64
#define SPARE_OPEN_CHUNKS 512
#define SOCKET_SECONDS 2

_Static_assert(sizeof(struct state) <= FIRST_CHUNK * CHUNK_SIZE, "the state overlaps a chunk");

struct state *state;
static _Atomic uint32_t mapped_chunks, open_chunks;

/* Reading a page of the arena makes it take memory, and some programs read all their mappings. So
 * only its start is open, and that grows in rare, large steps. */
static bool open_up_to(uint32_t wanted)
{
    uint32_t most = mapped_chunks, count = wanted < most ? wanted : most, open = READ(open_chunks);
    if (count > open && KERNEL(mprotect, state, (size_t)count * CHUNK_SIZE, PROT_READ | PROT_WRITE))
        return false;
    while (count > open && !EXCHANGE(open_chunks, open, count))
        continue;
    return true;
}

void open_whole_arena(void) { open_up_to(MAX_CHUNKS); }

static bool reach_chunk(uint32_t index)
{
    return index < mapped_chunks &&
           (likely(index < READ(open_chunks)) || open_up_to(2 * index + SPARE_OPEN_CHUNKS));
}

bool reach(uint32_t reference) { return reach_chunk(reference / (CHUNK_SIZE / REFERENCE_UNIT)); }

/* bpfsee's own descriptor is out of reach for another user, or from another namespace. */
static long ask_for_arena(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (length(library_path) + sizeof ".socket" > sizeof address.sun_path)
        return -1;
    append(append(address.sun_path, library_path), ".socket");
    long channel = KERNEL(socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (channel < 0)
        return -1;
    struct timeval limit = {.tv_sec = SOCKET_SECONDS};
    KERNEL(setsockopt, channel, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    KERNEL(setsockopt, channel, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    struct {
        size_t size;
        int level, type, fd;
    } rights = {.fd = -1};
    char byte;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1,
                             .msg_control = &rights, .msg_controllen = sizeof rights};
    if (KERNEL(connect, channel, &address, sizeof address) == 0)
        KERNEL(recvmsg, channel, &message, MSG_CMSG_CLOEXEC);
    KERNEL(close, channel);
    return rights.fd;
}

static uint32_t chunks_within(rlim_t address_limit, uint32_t most)
{
    rlim_t share = address_limit / SHARE_OF_ADDRESS_LIMIT / CHUNK_SIZE;
    share = share < LEAST_CHUNKS ? LEAST_CHUNKS : share;
    return share < most ? share : most;
}

/* Closes `fd`. */
static bool map_from(long fd)
{
    if (fd < 0)
        return false;
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    KERNEL(prlimit64, 0, RLIMIT_AS, NULL, &limit);
    uint64_t magic = 0;
    KERNEL(pread64, fd, &magic, sizeof magic, 0);
    long address = -1;
    if (magic == STATE_MAGIC) {
        mapped_chunks = chunks_within(limit.rlim_cur, KERNEL(lseek, fd, 0, SEEK_END) / CHUNK_SIZE);
        size_t size = (size_t)mapped_chunks * CHUNK_SIZE;
        address = KERNEL(mmap, 0, size, PROT_NONE, MAP_SHARED | MAP_NORESERVE, fd);
        if (address >= 0)
            KERNEL(madvise, address, size, MADV_DONTDUMP);
    }
    KERNEL(close, fd);
    state = address < 0 ? NULL : (struct state *)address;
    if (state && !reach_chunk(FIRST_CHUNK - 1))
        state = NULL;
    return state;
}

bool map_arena(void)
{
    char link[length(library_path) + sizeof ".state"];
    append(append(link, library_path), ".state");
    int flags = O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
    return map_from(KERNEL(openat, AT_FDCWD, link, flags)) || map_from(ask_for_arena());
}

/* The arena counts towards a limit on the address space, so its unused end is given up first. */
static enum handling on_set_limit(struct call *call)
{
    const long *given = call->arguments + call->patch->detail;
    const struct rlimit *limit = (const struct rlimit *)given[1];
    long pid = call->patch->detail ? (int)call->arguments[0] : 0;
    if ((int)given[0] != RLIMIT_AS || !limit || (pid && pid != process.pid))
        return JUMP_ON;
    uint32_t before = READ(mapped_chunks), kept = chunks_within(limit->rlim_cur, before);
    mapped_chunks = kept;
    uint32_t used = state->chunks_used;
    kept = used > kept ? used : kept;
    if (kept < before)
        KERNEL(munmap, (char *)state + (size_t)kept * CHUNK_SIZE,
               (size_t)(before - kept) * CHUNK_SIZE);
    return JUMP_ON;
}

/* Locking the arena would fill all of it. So pages are locked as they are touched, and ours not. */
static enum handling on_lock_all(struct call *call)
{
    int flags = call->arguments[0];
    if (!(flags & MCL_CURRENT))
        return JUMP_ON;
    call->arguments[0] |= MCL_ONFAULT;
    call->result = call_original(call);
    call->arguments[0] = flags;
    KERNEL(munlock, state, (size_t)mapped_chunks * CHUNK_SIZE);
    return RETURN;
}

void guard_arena(struct module *libc)
{
    static const struct hook hooks[] = {
        {"setrlimit", on_set_limit, 0},
        {"prlimit", on_set_limit, 1},
        {"mlockall", on_lock_all, 0},
    };
    hook_functions(libc, hooks, COUNT(hooks));
}

static void *take_chunk_for(uint32_t owner, uint32_t kind, uint64_t label)
{
    if (!owner)
        return NULL;
    for (uint32_t index = PEEK(state->first_free_chunk); index < mapped_chunks; index++) {
        struct chunk *chunk = &state->chunks[index];
        uint32_t nobody = 0, used = PEEK(state->chunks_used);
        if (PEEK(chunk->owner) || !EXCHANGE(chunk->owner, nobody, owner))
            continue;
        chunk->kind = kind;
        chunk->label = label;
        PUBLISH(state->first_free_chunk, index + 1);
        while (used <= index &&
               !atomic_compare_exchange_strong(&state->chunks_used, &used, index + 1))
            continue;
        if (!reach_chunk(index))
            break;
        return (char *)state + (size_t)index * CHUNK_SIZE;
    }
    lose(LOSS_ROOM);
    return NULL;
}

void *take_chunk(uint32_t kind, uint64_t label)
{
    return take_chunk_for(process.reference, kind, label);
}

void *chunk_at(_Atomic uint32_t *reference, uint32_t kind)
{
    uint32_t found = READ(*reference);
    if (!found) { /* If another thread is first, this chunk stays unused. */
        uint32_t fresh = reference_to(take_chunk(kind, 0));
        found = EXCHANGE(*reference, found, fresh) ? fresh : found;
    }
    return found ? referent(found) : NULL;
}

static void *allocate_for(uint32_t owner, struct pool *pool, uint32_t kind, size_t size)
{
    size_t alignment = size % 64 ? REFERENCE_UNIT : 64;
    if (size > CHUNK_SIZE)
        return NULL;
    for (uint64_t next = READ(pool->next);;) {
        uint64_t start = (next + alignment - 1) & -alignment;
        bool is_mapped = reach_chunk(start / CHUNK_SIZE);
        if (start % CHUNK_SIZE == 0 || start % CHUNK_SIZE + size > CHUNK_SIZE || !is_mapped) {
            char *chunk = take_chunk_for(owner, kind, 0);
            if (chunk) /* If another thread was first, the rest of this chunk stays unused. */
                EXCHANGE(pool->next, next, chunk - (char *)state + size);
            return chunk;
        }
        if (EXCHANGE(pool->next, next, start + size))
            return (char *)state + start;
    }
}

void *allocate_from(struct pool *pool, uint32_t kind, size_t size)
{
    return allocate_for(process.reference, pool, kind, size);
}

void *allocate(size_t size)
{
    struct image *image = READ(process.image);
    return image ? allocate_from(&image->pool, CHUNK_PLAIN, size) : NULL;
}

void *allocate_lasting(size_t size)
{
    return allocate_for(RUN_OWNER, &state->pool, CHUNK_PLAIN, size);
}

/* Joins two texts. */
uint32_t keep_text(const char *first, const char *second)
{
    char *text = allocate_lasting(length(first) + length(second) + 1);
    if (text)
        append(append(text, first), second);
    return reference_to(text);
}
