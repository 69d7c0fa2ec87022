/* A library with a function for each way of returning, and with -DDRIVER a program that calls them.
 * The comments say which instructions the kernel would have to step. */
#ifdef DRIVER
#include "calls_expect.h"

long commits_at_entry(long), moves_result(long), fails_fatally(long), retries(long), searches(long),
    after_call(long), cancellable(long);

int main(void)
{
    TIMES(3) {
        CHECK(CALL(commits_at_entry, round_) == !!round_);
        CHECK(CALL(moves_result, round_) == (round_ < 2 ? 0 : 7));
        CHECK(CALL(fails_fatally, 1) == 1);
        CHECK(CALL(retries, round_) == 0);
        CHECK(CALL(searches, round_ + 1) == 0);
        CHECK(CALL(after_call, round_) == round_);
        CHECK(CALL(cancellable, 0) > 0);
    }
}
#else
#define FUNCTION(name, code)                                                        \
    __asm__(".intel_syntax noprefix\n.text\n.globl " #name "\n.type " #name ", @function\n" #name \
            ":\n.cfi_startproc\n" code "\n.cfi_endproc\n.size " #name ", . - " #name          \
            "\n.att_syntax")
#define PUSH "push rbx\n.cfi_adjust_cfa_offset 8\n"
#define LEAVE "pop rbx\n.cfi_adjust_cfa_offset -8\nret\n.cfi_adjust_cfa_offset 8\n"

__asm__(".hidden brief, fatal");
FUNCTION(brief, "ret");
FUNCTION(fatal, "ud2");
FUNCTION(commits_at_entry, "test rdi, rdi\nje 1f\nmov eax, 1\nret\n1: xor eax, eax\nret");
FUNCTION(moves_result, PUSH "mov rbx, rdi\ncmp rdi, 1\njb 1f\nje 2f\nmov ebx, 7\njmp 1f\n"
                       "2: xor ebx, ebx\n1: mov rax, rbx\n" LEAVE);
FUNCTION(fails_fatally, PUSH "1: mov rax, rdi\ntest rdi, rdi\nje 2f\n" LEAVE "2: call fatal\njmp 1b");
FUNCTION(retries, PUSH "1: mov rax, [rsp]\nlock cmpxchg [rsp], rax\njne 1b\nxor eax, eax\n" LEAVE);
/* A probe in this loop could fire any number of times, so its ret is stepped. */
FUNCTION(searches, PUSH "1: dec rdi\njne 1b\nxor eax, eax\n" LEAVE);
/* Only the way through the call is. */
FUNCTION(after_call, PUSH "mov rbx, rdi\ntest rdi, rdi\nje 1f\ncall brief\ninc edx\n1: mov rax, rbx\n" LEAVE);
FUNCTION(cancellable, PUSH "sub rsp, 16\n.cfi_adjust_cfa_offset 16\nmov eax, 39\nsyscall\n"
                      "test rax, rax\njs 1f\nmov [rsp + 8], rax\ncall brief\nmov rax, [rsp + 8]\n"
                      "add rsp, 16\n.cfi_adjust_cfa_offset -16\n" LEAVE "1: ud2");
#endif
