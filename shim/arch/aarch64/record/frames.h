/* What rules.c and stacks.c know of AArch64's frames. */
#pragma once

/* DWARF's numbers for registers. */
enum { DWARF_FP = 29, DWARF_RETURN_ADDRESS = 30, DWARF_SP = 31 };

#define INSTRUCTION_SHIFT 2
#define RULE_BITS 32
#define MAX_SLOT 128
#define MAX_OFFSET (1u << 19)

/* GCC saves the return address near the bottom of a frame, and Clang near its top. The frame
 * pointer lies one or two words below it. Returns 0 for a rule that doesn't fit. */
static inline uint32_t pack_rule(struct rule rule)
{
    bool is_from_bottom = rule.return_slot >= MAX_SLOT;
    unsigned slot = is_from_bottom ? rule.offset - rule.return_slot : rule.return_slot;
    unsigned fp_place = rule.fp_slot ? rule.fp_slot - rule.return_slot : 0;
    if (rule.offset >= MAX_OFFSET || slot >= MAX_SLOT || fp_place > 3 || (rule.fp_slot && !fp_place))
        return 0;
    return rule.offset << 13 | slot << 6 | is_from_bottom << 5 | fp_place << 3 | rule.base;
}

static inline struct rule unpack_rule(uint32_t packed)
{
    unsigned offset = packed >> 13, slot = packed >> 6 & (MAX_SLOT - 1), fp_place = packed >> 3 & 3;
    unsigned return_slot = packed >> 5 & 1 ? offset - slot : slot;
    return (struct rule){packed & 7, fp_place ? return_slot + fp_place : 0, offset, return_slot};
}

static inline unsigned return_slot_of(struct rule rule) { return rule.return_slot; }

/* A handler returns to the vDSO, which has no unwind rules there. */
static inline bool ends_handler(const struct module *module, uintptr_t return_address)
{
    const uint32_t *code = (const uint32_t *)return_address;
    const struct link_map *map = module->map;
    return map && after(map->l_name, "linux-vdso") && return_address % 4 == 0 &&
           return_address + 8 <= PEEK(module->end) &&
           code[0] == 0xd2801168 /* mov x8, #139 */ && code[1] == SYSCALL_INSTRUCTION;
}
