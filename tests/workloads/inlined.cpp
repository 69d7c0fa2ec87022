// Prints the file address that a call returns to, from inside two inlined functions.
#include <cstdio>

extern "C" char __ehdr_start;

__attribute__((noipa)) void report()
{
	printf("%ld\n", (char *)__builtin_return_address(0) - &__ehdr_start);
}

namespace app {
__attribute__((always_inline)) inline void inner(int) { report(); }
__attribute__((always_inline)) inline void middle(char) { inner(1); }
__attribute__((noipa)) static int outer(long)
{
	middle('a');
	return 0;
}
}

int main() { return app::outer(0); }
