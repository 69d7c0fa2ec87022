/* Calls every function of names.h with seeded arguments, and prints for each how many calls began
 * and how many returned. A seccomp filter refuses their system calls, so none can do harm, and a
 * new child takes over when one crashes. The driver itself calls nothing in libc. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define F(name) __asm__(".text\ncall_" #name ": jmp " #name "@PLT");
#include "names.h"
#undef F
#define F(name) long call_##name(long, ...);
#include "names.h"
#undef F
static const struct {
    const char *name;
    long (*call)(long, ...);
} functions[] = {
#define F(name) {#name, call_##name},
#include "names.h"
};
#define COUNT (sizeof functions / sizeof *functions)

#define PASSWORD 0x5eed    /* as a sixth argument, it lets the driver's system calls through */
#define SCRATCH 0x10000L   /* low enough to serve as a size too */
#define SCRATCH_SIZE (1L << 24)

static struct {
    unsigned long next;
    unsigned begun[COUNT], returned[COUNT];
} *progress;

static long kernel(long number, long a, long b, long c, long d, long e)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e;
    register long r9 __asm__("r9") = number == SYS_mmap ? 0 : PASSWORD;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

static void confine(void)
{
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ALLOW(value) \
    BPF_JUMP(BPF_JMP | BPF_JEQ, value, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
    static struct sock_filter rules[] = {
        LOAD(args[5]), ALLOW(PASSWORD), LOAD(nr), ALLOW(SYS_brk), ALLOW(SYS_exit_group),
        ALLOW(SYS_exit),
        /* The preload engine opens more of its memory so, which harms nothing here. */
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mprotect, 0, 3), LOAD(args[2]), ALLOW(PROT_READ | PROT_WRITE),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | 1),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (kernel(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        kernel(SYS_prctl, PR_SET_SECCOMP, SECCOMP_MODE_FILTER, (long)&filter, 0, 0)) {
        progress->next = COUNT;
        kernel(SYS_exit_group, 1, 0, 0, 0, 0);
    }
}

static unsigned long roll(unsigned long *dice, unsigned long sides)
{
    *dice = *dice * 6364136223846793005 + 1442695040888963407;
    return (*dice >> 33) % sides;
}

static long argument(unsigned long *dice, int position, int is_wild)
{
    char *place = (char *)SCRATCH + 4096 * position;
    if (is_wild && roll(dice, 2))
        for (int at = 0; at < 4; at++)
            place[at] = "12.5"[at];
    return is_wild && position && !roll(dice, 3) ? (long)roll(dice, 4) : (long)place;
}

static void exercise(unsigned long index)
{
    static const double numbers[] = {0.5, 2, -1, 0, 1e300, 1e-310, 37.25};
    static const long patience[] = {0, 0, 0, 20000}; /* of CPU time, for those that spin */
    unsigned long dice = SEED * 1000003 + index;
    kernel(SYS_setitimer, 2, (long)patience, 0, 0, 0);
    for (int left = 3 + roll(&dice, 5), done = 0; done < left; done++) {
        long a[6];
        kernel(SYS_madvise, SCRATCH, SCRATCH_SIZE, MADV_DONTNEED, 0, 0);
        for (int position = 0; position < 6; position++)
            a[position] = argument(&dice, position, done);
        double x = numbers[roll(&dice, 7)], y = numbers[roll(&dice, 7)];
        progress->begun[index]++;
        /* A callee may overwrite the arguments that it expects on the stack. */
        long double s = x, t = y;
        functions[index].call(a[0], a[1], a[2], a[3], a[4], a[5], x, y, s, t, s, t, s, t);
        progress->returned[index]++;
    }
}

int main(void)
{
    static const long no_core[] = {1, 1};
    int access = PROT_READ | PROT_WRITE, anonymous = MAP_ANONYMOUS | MAP_PRIVATE;
    kernel(SYS_setrlimit, 4, (long)no_core, 0, 0, 0);
    progress = (void *)kernel(SYS_mmap, 0, sizeof *progress, access, MAP_SHARED | MAP_ANONYMOUS, -1);
    if (kernel(SYS_mmap, SCRATCH, SCRATCH_SIZE, access, anonymous | MAP_FIXED_NOREPLACE, -1) < 0)
        return 1;
    while (progress->next < COUNT) {
        if (!kernel(SYS_fork, 0, 0, 0, 0, 0)) {
            confine();
            while (progress->next < COUNT)
                exercise(progress->next++);
            kernel(SYS_exit_group, 0, 0, 0, 0, 0);
        }
        kernel(SYS_wait4, -1, 0, 0, 0, 0);
    }
    for (unsigned long index = 0; index < COUNT; index++) {
        char line[] = {'0' + progress->begun[index], ' ', '0' + progress->returned[index], '\n'};
        kernel(SYS_write, 1, (long)line, sizeof line, 0, 0);
    }
    kernel(SYS_exit_group, 0, 0, 0, 0, 0);
}
