/* Reaches the reads and writes that libc makes itself, for stdio or for its own needs.
 *
 * libc calls its own `read` directly, past any preload. So the shim finds those calls in libc's
 * code, and changes where they lead. Nothing else changes: the functions themselves stay as they
 * are, so cancellation, unwinding, breakpoints and uprobes work as before. */
#include "shim.h"

#include <sys/auxv.h>
#include <sys/mman.h>

#define INNER_FUNCTIONS(X)                          \
    X(F_READ, read, read, 0)                        \
    X(F_READ, __read_nocancel, read, LIBCS_OWN)     \
    X(F_PREAD, pread64, pread64, 0)                 \
    X(F_RECV, recv, recvfrom, LIBCS_OWN)            \
    X(F_WRITE, write, write, 0)                     \
    X(F_WRITE, __write_nocancel, write, LIBCS_OWN)  \
    X(F_PWRITE, pwrite64, pwrite64, 0)              \
    X(F_SEND, send, sendto, LIBCS_OWN)              \
    X(F_WRITEV, writev, writev, LIBCS_OWN)          \
    X(F_GETDENTS, getdents64, getdents64, 0)        \
    X(F_NANOSLEEP, nanosleep, nanosleep, 0)

#define STAND_IN(id, name, call, its_traits)                                                \
    static system_function real_##name;                                                     \
    static long inner_##name(SIX_ARGUMENTS)                                                 \
    {                                                                                       \
        if (can_pass(id))                                                                   \
            return real_##name(a, b, c, d, e, f);                                           \
        struct entry entry = {SYS_##call, id, .indirect = true, .traits = its_traits};      \
        return intercept(entry, real_##name, CALLER, (long[]){a, b, c, d, e, f});           \
    }
INNER_FUNCTIONS(STAND_IN)

#define ROW(id, name, call, its_traits) {id, #name, inner_##name, &real_##name},
static const struct {
    enum function function;
    const char *name;
    system_function stand_in, *real;
} inner[] = {INNER_FUNCTIONS(ROW)};

struct code {
    uint8_t *start;
    size_t size;
    uintptr_t targets[COUNT(inner)]; /* 0 for a function that isn't watched */
};

/* A library's program headers follow its ELF header, which is mapped at its base. */
const Elf64_Phdr *segment_of(const struct link_map *module, uint32_t type, uint32_t flags)
{
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)module->l_addr;
    const Elf64_Phdr *segments = (const Elf64_Phdr *)(module->l_addr + header->e_phoff);
    for (unsigned index = 0; index < header->e_phnum; index++)
        if (segments[index].p_type == type && (segments[index].p_flags & flags) == flags)
            return &segments[index];
    return NULL;
}

static system_function stand_in_for(const struct code *code, size_t offset)
{
    if (offset + BRANCH_BLOCK > code->size || !(possible_branches(code->start + offset) & 1))
        return NULL;
    for (unsigned index = 0; index < COUNT(inner); index++)
        if (code->targets[index] == branch_target(code->start + offset))
            return inner[index].stand_in;
    return NULL;
}

/* Other bytes may look like a call, but hardly like one to the very address of a function. */
static void find_calls(const struct code *code, struct libc_calls *found)
{
    uint64_t low_bits = 0; /* This rules most targets out at once. */
    for (unsigned index = 0; index < COUNT(inner); index++)
        low_bits |= (uint64_t)!!code->targets[index] << code->targets[index] / 16 % 64;
    found->count = 0;
    for (size_t block = 0; block + 2 * BRANCH_BLOCK <= code->size; block += BRANCH_BLOCK)
        for (unsigned bits = possible_branches(code->start + block); bits; bits &= bits - 1) {
            size_t offset = block + __builtin_ctz(bits);
            if (low_bits >> branch_target(code->start + offset) / 16 % 64 & 1 &&
                stand_in_for(code, offset) && found->count < MAX_LIBC_CALLS)
                found->offsets[found->count++] = offset;
        }
}

/* Another user's process may have written the list, so each place in it is checked. */
static bool redirect(const struct code *code, const struct libc_calls *calls)
{
    uintptr_t first = (uintptr_t)code->start & -getauxval(AT_PAGESZ);
    size_t size = (uintptr_t)code->start + code->size - first;
    if (KERNEL(mprotect, first, size, PROT_READ | PROT_WRITE | PROT_EXEC) < 0)
        return false;
    bool all_in_reach = calls->count < MAX_LIBC_CALLS;
    for (unsigned index = 0; index < calls->count && index < MAX_LIBC_CALLS; index++) {
        uint32_t offset = ((volatile const uint32_t *)calls->offsets)[index];
        system_function stand_in = stand_in_for(code, offset);
        if (stand_in)
            all_in_reach &= set_branch_target(code->start + offset, stand_in);
    }
    KERNEL(mprotect, first, size, PROT_READ | PROT_EXEC);
    return all_in_reach;
}

void redirect_calls_in(const struct link_map *libc)
{
    const Elf64_Phdr *segment = libc ? segment_of(libc, PT_LOAD, PF_X) : NULL;
    if (!segment)
        return;
    struct code code = {(uint8_t *)libc->l_addr + segment->p_vaddr, .size = segment->p_filesz};
    uint64_t key = code.size;
    bool any_watched = false, all_found = true;
    for (unsigned index = 0; index < COUNT(inner); index++) {
        if (idle[inner[index].function])
            continue;
        void *function = find_in(libc, &(struct symbol){.name = inner[index].name});
        size_t offset = (uint8_t *)function - code.start;
        any_watched = true;
        all_found &= offset < code.size || (!function && inner[index].name[0] == '_');
        code.targets[index] = (uintptr_t)function;
        key = mix(key, function ? offset : 0);
        if (!*inner[index].real) /* Those of the first libc serve all. */
            *inner[index].real = function;
    }
    if (!any_watched)
        return;

    enum { UNKNOWN, BEING_WRITTEN };
    struct libc_calls own, *shared = &state->libc_calls;
    uint32_t short_key = key | 2;
    bool is_known = __atomic_load_n(&shared->key, __ATOMIC_ACQUIRE) == short_key;
    bool is_first = !is_known && SWAP(shared->key, UNKNOWN, BEING_WRITTEN);
    struct libc_calls *calls = is_known || is_first ? shared : &own;
    if (!is_known)
        find_calls(&code, calls);
    if (is_first)
        __atomic_store_n(&shared->key, short_key, __ATOMIC_RELEASE);
    if (!redirect(&code, calls) || !all_found)
        count_blind_spot(LIBC_UNCHANGED);
}
