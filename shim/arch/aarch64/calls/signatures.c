/* Fits the unwind rules of the return stubs to this kernel.
 *
 * They find their stub by a return address, and mask its signature off. The mask in the file is
 * for addresses of 48 bits. Where they are narrower, the signature begins lower. */
#include "calls.h"

#include <sys/mman.h>

#define MASK_IN_FILE 0xfffffffffff0ul
#define OP_CONST8U 0x0e
#define OP_AND 0x1a

bool prepare_stubs(void)
{
    uint64_t mask = plain_address(MASK_IN_FILE), found;
    if (mask == MASK_IN_FILE)
        return true;
    extern const uint8_t __GNU_EH_FRAME_HDR[];
    const int32_t *distance = (const int32_t *)__GNU_EH_FRAME_HDR + 1;
    uint8_t *start = (uint8_t *)distance + *distance, *end = start;
    while (*(uint32_t *)end) /* Each record begins with its size. */
        end += 4 + *(uint32_t *)end;
    uintptr_t page = (uintptr_t)start & -PAGE_BYTES, size = (uintptr_t)end - page;
    if (KERNEL(mprotect, page, size, PROT_READ | PROT_WRITE | PROT_EXEC))
        return false;
    for (uint8_t *at = start; at + 10 <= end; at++)
        if (at[0] == OP_CONST8U && at[9] == OP_AND && *(uint64_t *)memcpy(&found, at + 1, 8) == MASK_IN_FILE)
            memcpy(at + 1, &mask, sizeof mask);
    KERNEL(mprotect, page, size, PROT_READ | PROT_EXEC);
    return true;
}
