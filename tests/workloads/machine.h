/* What workloads need of each CPU. */
#pragma once

#if defined(__aarch64__)

/* Makes a system call without libc. */
static inline long kernel(long number, long a, long b, long c)
{
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a;
    register long x1 __asm__("x1") = b, x2 __asm__("x2") = c, x3 __asm__("x3") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
}
#define SCRATCH_REGISTER "x9"
#define PRESERVED_REGISTER "x28"
#define spin_and_clear_result() __asm__ volatile("mov x0, 0; yield" : : : "x0")
#define SYS_pause SYS_ppoll /* with no descriptors and no time limit */

#else

static inline long kernel(long number, long a, long b, long c)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}
#define SCRATCH_REGISTER "r9"
#define PRESERVED_REGISTER "r15"
#define spin_and_clear_result() __asm__ volatile("xor %%eax, %%eax; pause" : : : "rax")

#endif
