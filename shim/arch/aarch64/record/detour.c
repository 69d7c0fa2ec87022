/* Puts a branch over a function's first instruction, and moves that into its patch.
 *
 * That instruction may be the one on which BTI lets calls land. But patches.c has set the module's
 * protection anew by now, without BTI. A signing of x30 works as well in its new place. */
#include "record.h"

#define FIND_PATCH 0x10ffff10 /* adr x16, .-32 */
#define LOAD 0x58000000       /* ldr of a word that is near */
#define JUMP_BY_X17 0xd61f0220
#define WORD_AT 8 /* Two words lie so many instructions into the code. */

_Static_assert(offsetof(struct patch, code) == 32 && sizeof(struct patch) == 256, "see above");

struct machine machine;
extern const char enter_handler[], enter_lean_handler[];

static uint32_t *write_branch(uint32_t *at, const uint32_t *target)
{
    *at = BRANCH | branch_distance(at, target);
    return at + 1;
}

static uint32_t *write_load(uint32_t *at, unsigned destination, uint32_t *word, uintptr_t value)
{
    memcpy(word, &value, sizeof value);
    *at = LOAD | (word - at) << 5 | destination;
    return at + 1;
}

/* Returns how many bits a conditional branch has for its distance, and 0 for anything else. */
static int width_of_condition(uint32_t instruction)
{
    if (instruction >> 24 == 0x54 || (instruction & 0x7e000000) == 0x34000000) /* b.cond, cbz */
        return 19;
    return (instruction & 0x7e000000) == 0x36000000 ? 14 : 0; /* tbz */
}

static bool can_move(uint32_t instruction)
{
    bool is_call = (is_branch(instruction) && instruction & LINKS) ||
                   (instruction & 0xfee00000) == 0xd6200000;
    bool is_near_load = (instruction & 0x3b000000) == 0x18000000;
    bool is_breakpoint = (instruction & 0xffe0001f) == 0xd4200000;
    return !is_call && !is_near_load && !is_breakpoint;
}

/* Writes code that does what `function` does. `word` is room for an address. */
static void write_moved(uint32_t *at, const uint32_t *function, uint32_t *word)
{
    uint32_t first = *function;
    int width = width_of_condition(first);
    if (is_branch(first)) {
        write_branch(at, function + signed_field(first, 0, 26));
    } else if (width) {
        *at = (first & ~(((1u << width) - 1) << 5)) | 2 << 5;
        write_branch(write_branch(at + 1, function + 1), function + signed_field(first, 5, width));
    } else if ((first & 0x1f000000) == 0x10000000) { /* adr, or with the top bit adrp */
        long distance = signed_field(first, 5, 19) * 4 + (first >> 29 & 3);
        uintptr_t from = (uintptr_t)function;
        uintptr_t value = first >> 31 ? (from & -4096ul) + distance * 4096 : from + distance;
        write_branch(write_load(at, first & 31, word, value), function + 1);
    } else {
        *at = first;
        write_branch(at + 1, function + 1);
    }
}

bool detour(struct patch *patch, size_t function_size, bool is_lean)
{
    (void)function_size;
    uint32_t *function = (uint32_t *)patch->address, *code = (uint32_t *)patch->code;
    if (patch->address % 4 || !can_move(*function))
        return false;
    const char *entry = is_lean ? enter_lean_handler : enter_handler;
    code[0] = FIND_PATCH;
    write_load(code + 1, 17, code + WORD_AT, (uintptr_t)entry);
    code[2] = JUMP_BY_X17;
    patch->original = (void *)(code + 3);
    write_moved(code + 3, function, code + WORD_AT + 2);
    __builtin___clear_cache((char *)code, (char *)(code + WORD_AT));
    write_branch(function, code);
    __builtin___clear_cache((char *)function, (char *)(function + 1));
    return true;
}
