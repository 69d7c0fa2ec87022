/* How AArch64 numbers its system calls, for bpf/ and the supervisor. It needs syscalls/records.h.
 * bpfsee/arch/aarch64/syscalls.py has their names. */

/* The table of roles has a block for each ABI, and a slot for all the rest. */
#define BLOCK_SLOTS 1024
#define ROLE_SLOTS (2 * BLOCK_SLOTS + 1)

/* Returns the number under its variant, which is 1 for a 32-bit program. */
static __always_inline u64 identify_call(u32 nr, bool is_32_bit, u64 first_argument)
{
    (void)first_argument;
    return nr | (u64)is_32_bit << VARIANT_SHIFT;
}

static __always_inline u32 variant_of(u64 what)
{
    return what >> VARIANT_SHIFT & 0xff;
}

/* No call here has its arguments in an array. */
static __always_inline bool has_argument_array(u64 what)
{
    (void)what;
    return false;
}

static __always_inline u64 pointer_size_of(u64 what)
{
    return variant_of(what) ? 4 : 8;
}

static __always_inline u32 role_slot_of(u64 what)
{
    u32 nr = what;
    return nr < BLOCK_SLOTS ? (variant_of(what) ? BLOCK_SLOTS : 0) + nr : ROLE_SLOTS - 1;
}
