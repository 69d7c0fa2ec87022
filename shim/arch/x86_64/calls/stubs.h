/* What stubs.S shares with the C code that counts calls, and what that code knows of x86-64. */
#pragma once

#define STUB_BYTES 16
#define MAX_FUNCTIONS 32768
#define PLAIN_STUB_BYTES 128
#define MAX_PLAIN 63
#define RETURN_STUBS 16384
#define FUNCTION_SHIFT 48 /* The loader maps no code above this. */
#define QUICK_BUCKETS 2048
#define QUICK_VOLUME 3 /* A quick call adds up this argument, as memcpy needs. */

/* Offsets and values, which the C code checks. */
#define THREAD_QUICK_ROW 0
#define THREAD_LATEST_SLOT 8
#define THREAD_PLAIN_ROWS 704
#define THREAD_QUICK_ROWS 1216
#define ROW_BYTES 8
#define QUICK_SITE_SHIFT 5
#define QUICK_TARGET 8
#define QUICK_STUB 16
#define QUICK_NUMBER 24
#define QUICK_NEXT 28

#ifndef __ASSEMBLER__

#define VDSO_CLOCK "__vdso_clock_gettime"
#define IS_CALL_SLOT(type) ((type) == R_X86_64_JUMP_SLOT)
#define IS_POINTER_SLOT(type) ((type) == R_X86_64_GLOB_DAT || (type) == R_X86_64_64)

extern const char entry_stubs[], plain_stubs[], return_stubs[], site_frame[];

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

#endif
