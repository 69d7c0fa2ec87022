/* What the code that counts calls knows of x86-64. */
#pragma once

#define VDSO_CLOCK "__vdso_clock_gettime"
#define IS_CALL_SLOT(type) ((type) == R_X86_64_JUMP_SLOT)
#define IS_POINTER_SLOT(type) ((type) == R_X86_64_GLOB_DAT || (type) == R_X86_64_64)
#define CAN_HAVE_STUB(symbol) true

/* A call on its slow way, as stubs.S lays it out on the stack. */
struct entering {
    long arguments[6];
    long vector_count;
    uintptr_t frame_pointer, target, return_address;
};

/* Returns where the call before `returns_to` leads, or the slot that it reads. Returns 0 if it goes
 * through a register. */
static inline uintptr_t direct_callee(uintptr_t returns_to)
{
    const uint8_t *end = (const uint8_t *)returns_to;
    bool is_direct = end[-5] == 0xe8 || (end[-6] == 0xff && end[-5] == 0x15);
    return is_direct ? returns_to + *(const int32_t *)(end - 4) : 0;
}

/* The stubs need nothing at the start. Returns false on failure. */
static inline bool prepare_stubs(void) { return true; }
