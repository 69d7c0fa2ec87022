/* What rules.c and stacks.c know of x86-64's frames. */
#pragma once

/* DWARF's numbers for registers. */
enum { DWARF_FP = 6, DWARF_SP = 7, DWARF_RETURN_ADDRESS = 16 };

#define INSTRUCTION_SHIFT 0
#define RULE_BITS 31
#define MAX_FP_SLOT 128
#define MAX_OFFSET (1u << 21)

/* Returns 0 for a rule that doesn't fit. */
static inline uint32_t pack_rule(struct rule rule)
{
    bool fits = rule.offset < MAX_OFFSET && rule.fp_slot < MAX_FP_SLOT;
    return fits ? rule.offset << 10 | rule.fp_slot << 3 | rule.base : 0;
}

static inline struct rule unpack_rule(uint32_t packed)
{
    return (struct rule){packed & 7, packed >> 3 & (MAX_FP_SLOT - 1), packed >> 10 & (MAX_OFFSET - 1), 1};
}

/* A call always pushes its return address. */
#define return_slot_of(rule) 1

/* The code that a handler returns to has unwind rules that say so. */
#define ends_handler(module, return_address) false
