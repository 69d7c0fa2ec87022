/* What the code that counts calls knows of AArch64. */
#pragma once

#define VDSO_CLOCK "__kernel_clock_gettime"
#define IS_CALL_SLOT(type) ((type) == R_AARCH64_JUMP_SLOT)
#define IS_POINTER_SLOT(type) ((type) == R_AARCH64_GLOB_DAT || (type) == R_AARCH64_ABS64)

/* A function with this mark may take SVE registers, which a system call of ours would clear. */
#define VARIANT_PCS 0x80
#define CAN_HAVE_STUB(symbol) (!((symbol)->st_other & VARIANT_PCS))

/* A call on its slow way, as stubs.S lays it out on the stack. */
struct entering {
    long arguments[8];
    uintptr_t result_address, target, frame_pointer, return_address;
};

/* Returns where the call before `returns_to` leads, or 0 if it goes through a register. */
static inline uintptr_t direct_callee(uintptr_t returns_to)
{
    const uint32_t *call = (const uint32_t *)returns_to - 1;
    return is_branch(*call) && *call & LINKS ? (uintptr_t)(call + signed_field(*call, 0, 26)) : 0;
}

/* signatures.c. Returns false on failure. */
bool prepare_stubs(void);
