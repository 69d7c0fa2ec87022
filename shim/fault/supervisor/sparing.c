/* Says which system calls are not the supervisor's to fault: the loader's, a runtime's own, and
 * those that the shim has seen already. */
#include "supervisor.h"

#define MOST_STACK_WORDS 2048

/* musl's loader is its libc. The program has begun once its code has called anything. */
static bool is_loading(void)
{
    uintptr_t sp = stopped->call.sp & -8ul;
    size_t count = (process->first_sp - sp) / 8;
    const uintptr_t *words = count <= MOST_STACK_WORDS ? view(sp, count * 8) : NULL;
    uintptr_t unsaved = plain_address(UNSAVED_RETURN(stopped));
    bool has_begun = !words;
    for (size_t index = 0; index < process->mapping_count; index++) {
        const struct code_mapping *code = &process->mappings[index];
        for (size_t at = 0; words && code->owner == EXECUTABLE && at <= count; at++) {
            uintptr_t word = at < count ? plain_address(words[at]) : unsaved;
            has_begun |= code->start < word && word < code->end && word != process->entry;
        }
    }
    if (has_begun)
        process->first_sp = 0;
    return !has_begun;
}

/* Go's runtime has a function for each call that it makes. The program's calls all go through a
 * few that take the number as an argument. */
static bool is_go_runtime(uintptr_t pc)
{
    static struct { uintptr_t pc; uint64_t lineage; bool answer; } known[64];
    __auto_type slot = &known[mix(pc, 0) % COUNT(known)];
    if (slot->pc != pc || slot->lineage != this_process.lineage) {
        const uint8_t *code = view(pc - FIXED_CALL_SIZE, FIXED_CALL_SIZE);
        slot->pc = pc;
        slot->lineage = this_process.lineage;
        slot->answer = code && makes_fixed_call(code, stopped->call.what);
    }
    return slot->answer;
}

bool is_spared(enum function function)
{
    uintptr_t pc = stopped->call.pc;
    switch (mapping_at(pc)->owner) {
    case LOADER:
    case SHIM: return true;
    case LIBC:
        if (process->has_shim && function < F_NAMED)
            return true;
        break;
    case EXECUTABLE:
        if (process->is_go)
            return function == F_EPOLL_WAIT || is_go_runtime(pc);
        break;
    case OTHER_CODE: /* The runtime of a sanitizer makes raw calls too. */
        if (process->has_shim)
            return true;
    }
    return process->first_sp && is_loading();
}
