/* Puts a jump over a function's first instructions, and moves those into its patch.
 *
 * This happens before the program runs, with no help from bpfsee, so it can't use a disassembler.
 * It needs only the lengths of instructions, and refuses a function that it doesn't understand. */
#include "record.h"

#define JUMP_BYTES 5
#define LONGEST_SWEEP 8192
enum { CALL = 0xe8, JUMP = 0xe9, SHORT_JUMP = 0xeb, RETURN_NEAR = 0xc3, ESCAPE = 0x0f };
enum { PUSH_WORD = 0x35, JUMP_BY_WORD = 0x25 }; /* after 0xff, for a word at a distance */

extern const char enter_handler[], enter_lean_handler[];

/* What follows each opcode. m: a ModRM operand. b, w, z: an immediate of 1, 2, or 2 or 4 bytes.
 * B, Z: ModRM and such an immediate. v: one of up to 8 bytes. t, T: ModRM, and b or z for `test`.
 * j, J: a branch's distance of 1 or 4 bytes. p: it is a prefix. ?: it is not known here. */
static const char plain_forms[] = "mmmmbz??mmmmbz??mmmmbz??mmmmbz??mmmmbzp?mmmmbzp?mmmmbzp?mmmmbzp?"
                                  "pppppppppppppppp................???mppppzZbB????jjjjjjjjjjjjjjjj"
                                  "BZ?Bmmmmmmmmmmmm..........?.....????....bz......bbbbbbbbvvvvvvvv"
                                  "BBw.??BZ?.??????mmmm????mmmmmmmm????????JJ?j????p?pp..tT......mm";
static const char escaped_forms[] = "?m???.?????.?m??mmmmmmmmmmmmmmmm????????mmmmmmmm?.??????????????"
                                    "mmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmBBBBmmm.????mmmm"
                                    "JJJJJJJJJJJJJJJJmmmmmmmmmmmmmmmm??.mBm?????mBmmmmmmmmmmmm?Bmmmmm"
                                    "mmBmBBBm........mmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmm?";
_Static_assert(sizeof plain_forms == 257 && sizeof escaped_forms == 257, "one for each opcode");

struct instruction {
    unsigned size; /* 0 if it isn't understood */
    uint8_t opcode;
    bool is_branch, is_padding, is_indirect_call;
    bool is_last;         /* the next one isn't reached from it */
    unsigned distance_at; /* where it has an operand that counts from its end, or 0 */
    const uint8_t *target;
};

static int32_t read_distance(const uint8_t *at)
{
    return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
}

static uint8_t *write_distance(uint8_t *at, const void *target, const uint8_t *from)
{
    int32_t distance = (const uint8_t *)target - from;
    return (uint8_t *)memcpy(at, &distance, 4) + 4;
}

/* Returns the form of the opcode at `*at`, and moves past it. */
static char read_opcode(const uint8_t **at, bool *is_escaped)
{
    uint8_t first = *(*at)++;
    unsigned map = 0;
    if (first == 0xc4 || first == 0xc5) { /* AVX */
        map = first == 0xc5 ? 1 : **at & 0x1f;
        *at += first == 0xc5 ? 1 : 2;
    } else if (first == ESCAPE) {
        map = **at == 0x38 ? 2 : **at == 0x3a ? 3 : 1;
        *at += map > 1;
    }
    if (!(*is_escaped = map))
        return plain_forms[first];
    uint8_t opcode = *(*at)++;
    return map == 1 ? escaped_forms[opcode] : map == 2 ? 'm' : 'B';
}

static struct instruction decode(const uint8_t *code)
{
    struct instruction found = {0};
    const uint8_t *at = code;
    bool is_narrow = false, is_wide = false, is_escaped;
    for (; plain_forms[*at] == 'p'; at++) {
        is_narrow |= *at == 0x66;
        is_wide = (*at & 0xf8) == 0x48;
    }
    char form = read_opcode(&at, &is_escaped);
    found.opcode = at[-1];
    unsigned extension = 0;
    if (form == 'm' || form == 'B' || form == 'Z' || form == 't' || form == 'T') {
        unsigned mode = *at >> 6, operand = *at & 7;
        extension = *at++ >> 3 & 7;
        if (mode == 0 && operand == 5)
            found.distance_at = at - code;
        unsigned base = mode != 3 && operand == 4 ? *at++ & 7u : operand;
        at += mode == 1 ? 1 : mode == 2 || (mode == 0 && base == 5) ? 4 : 0;
    }
    if (extension < 2 && (form == 't' || form == 'T'))
        form = form == 't' ? 'b' : 'z';
    at += form == 'b' || form == 'B' || form == 'j' ? 1 : form == 'w' ? 2 : form == 'J' ? 4 : 0;
    if (form == 'z' || form == 'Z' || form == 'v')
        at += is_wide ? (form == 'v' ? 8 : 4) : is_narrow ? 2 : 4;

    found.size = form == '?' ? 0 : at - code;
    found.is_branch = form == 'j' || form == 'J';
    if (found.is_branch)
        found.target = at + (form == 'j' ? (int8_t)at[-1] : read_distance(at - 4));
    else if (found.distance_at)
        found.target = at + read_distance(code + found.distance_at);
    unsigned plain = is_escaped ? 0 : found.opcode;
    found.is_padding = plain == 0x90 || (is_escaped && found.opcode == 0x1f);
    found.is_indirect_call = plain == 0xff && extension == 2;
    found.is_last = plain == RETURN_NEAR || plain == JUMP || plain == SHORT_JUMP ||
                    (plain == 0xff && extension == 4);
    return found;
}

static uint8_t *write_jump(uint8_t *at, const void *target)
{
    *at = JUMP;
    return write_distance(at + 1, target, at + JUMP_BYTES);
}

/* Writes a PUSH_WORD or JUMP_BY_WORD, and puts the value that it reads at `word`. */
static uint8_t *write_indirect(uint8_t *at, uint8_t opcode, uint8_t *word, const void *value)
{
    memcpy(word, &value, sizeof value);
    at[0] = 0xff;
    at[1] = opcode;
    return write_distance(at + 2, word, at + 6);
}

/* A call returns to its old place, so that it can be unwound. `word` is room for that address. */
static uint8_t *write_moved(uint8_t *at, const uint8_t *code, const struct instruction *moved,
                            uint8_t *word)
{
    if (moved->is_indirect_call || (moved->is_branch && moved->opcode == CALL))
        at = write_indirect(at, PUSH_WORD, word, code + moved->size);
    if (!moved->is_branch) {
        memcpy(at, code, moved->size);
        if (moved->is_indirect_call)
            at[moved->distance_at - 1] = JUMP_BY_WORD;
        if (moved->distance_at)
            write_distance(at + moved->distance_at, moved->target, at + moved->size);
        return at + moved->size;
    }
    if (moved->opcode == CALL || moved->is_last)
        return write_jump(at, moved->target);
    at[0] = ESCAPE;
    at[1] = 0x80 | (moved->opcode & 0x0f);
    return write_distance(at + 2, moved->target, at + 6);
}

static bool branches_into(const uint8_t *function, size_t size, size_t covered)
{
    const uint8_t *end = function + (size < LONGEST_SWEEP ? size : LONGEST_SWEEP);
    for (const uint8_t *at = function; at < end;) {
        struct instruction next = decode(at);
        if (next.is_branch && next.target > function && next.target < function + covered)
            return true;
        at = next.size ? at + next.size : end;
    }
    return false;
}

bool detour(struct patch *patch, size_t function_size, bool is_lean)
{
    uint8_t *function = (uint8_t *)patch->address, *words = patch->code + DETOUR_BYTES - 24;
    uint8_t *at = write_indirect(patch->code, PUSH_WORD, words, patch);
    at = write_indirect(at, JUMP_BY_WORD, words + 8, is_lean ? enter_lean_handler : enter_handler);
    patch->original = (void *)at;

    size_t covered = 0;
    for (bool has_ended = false; covered < JUMP_BYTES;) {
        if (has_ended && function[covered] == 0xcc) { /* lld pads with breakpoints */
            covered++;
            continue;
        }
        struct instruction next = decode(function + covered);
        /* A call through the GOT, as with -fno-plt, is the only indirect one that can be moved. */
        bool is_stuck = next.is_indirect_call && !next.distance_at;
        if (!next.size || is_stuck || (has_ended && !next.is_padding))
            return false;
        at = write_moved(at, function + covered, &next, words + 16);
        covered += next.size;
        has_ended |= next.is_last;
    }
    if (branches_into(function, function_size, covered))
        return false;
    write_jump(at, function + covered);
    write_jump(function, patch->code);
    return true;
}
