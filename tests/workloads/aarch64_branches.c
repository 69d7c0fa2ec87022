/* A library whose functions get to `landing` by each kind of conditional jump, and a program that
 * calls them. Only the program's own three calls of `landing` are calls from outside. */
#ifdef LIBRARY

#define FUNCTION(name, code) \
    __asm__(".text\n.globl " #name "\n.type " #name ", %function\n" #name ":\n.cfi_startproc\n" \
            "bti c\n" code "\n.cfi_endproc\n.size " #name ", . - " #name)

FUNCTION(by_zero, "cbz w0, landing_here; ret");
FUNCTION(by_nonzero, "cbnz x0, landing_here; ret");
FUNCTION(by_bit, "tbnz x0, 40, landing_here; ret");
FUNCTION(by_flags, "cmp x0, 1; b.gt landing_here; ret");
FUNCTION(by_falling, "cmp x0, 0; b.eq 1f; b 2f; 1: ret; 2: mov x0, 1");
FUNCTION(landing, "mov x0, 7; ret");
__asm__(".set landing_here, landing");
/* Its loop goes back to its entry from between a load-exclusive and the store. */
FUNCTION(spins, "ldxr x1, [x0]; cbnz x1, spins_here; stxr w2, x1, [x0]; cbnz w2, spins_here; ret");
__asm__(".set spins_here, spins");

#else

long by_zero(long), by_nonzero(long), by_bit(long), by_flags(long), by_falling(long), landing(long);
void spins(long *);

int main(void)
{
    long values[] = {0, 1L << 40, 1}, lock = 0;
    for (int at = 0; at < 3; at++) {
        by_zero(values[at]), landing(0), by_nonzero(values[at]), by_bit(values[at]);
        by_flags(values[at]), by_falling(values[at]);
    }
    spins(&lock);
}

#endif
