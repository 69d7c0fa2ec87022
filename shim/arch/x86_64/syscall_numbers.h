/* How x86 numbers its system calls, for bpf/ and the supervisor. It needs syscalls/records.h.
 * bpfsee/arch/x86_64/syscalls.py has their names. */

#define X32_BIT (1 << 30)
#define I386_SOCKETCALL 102
#define I386_IPC 117
#define OPERATIONS 32 /* i386 reaches up to this many calls through each of the two above. */

/* The table of roles has a block for each ABI, then the operations, and a slot for all the rest. */
#define BLOCK_SLOTS 1024
#define ROLE_SLOTS (3 * BLOCK_SLOTS + 2 * OPERATIONS + 1)

/* Returns the number under its variant. That is 0 for x86_64 and x32, and for i386 it is 1 plus
 * the operation that socketcall or ipc was asked for. */
static __always_inline u64 identify_call(u32 nr, bool is_i386, u64 first_argument)
{
    if (!is_i386)
        return nr;
    u64 operation = nr == I386_SOCKETCALL || nr == I386_IPC ? (u16)first_argument : 0;
    return nr | (1 + (operation < OPERATIONS ? operation : 0)) << VARIANT_SHIFT;
}

static __always_inline u32 variant_of(u64 what)
{
    return what >> VARIANT_SHIFT & 0xff;
}

/* Returns whether the call's arguments are in an array that its second register points to. */
static __always_inline bool has_argument_array(u64 what)
{
    return variant_of(what) > 1 && (u32)what == I386_SOCKETCALL;
}

static __always_inline u64 pointer_size_of(u64 what)
{
    return variant_of(what) || what & X32_BIT ? 4 : 8;
}

static __always_inline u32 role_slot_of(u64 what)
{
    u32 variant = variant_of(what), nr = what, block = !!variant;
    if (variant > 1) {
        nr = (nr == I386_IPC ? OPERATIONS : 0) + variant - 1;
        block = 3;
    } else if (!variant && nr & X32_BIT) {
        nr -= X32_BIT;
        block = 2;
    }
    return nr < BLOCK_SLOTS ? block * BLOCK_SLOTS + nr : ROLE_SLOTS - 1;
}
