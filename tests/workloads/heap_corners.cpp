// Corners of C++ and of glibc. Blocks of 1001 and 118 bytes are lost, and nothing else is.
#include <cstdlib>
#include <cstring>

#define STEP __attribute__((noinline)) static void

static void *volatile kept[4], *volatile sink;

struct Plain { ~Plain() { sink = nullptr; } };
struct alignas(16) Wide { ~Wide() { sink = nullptr; } };
struct alignas(64) Wider { ~Wider() { sink = nullptr; } };

STEP empty_arrays()
{
	kept[0] = new Plain[0];
	kept[1] = new Wide[0];
	kept[2] = new Wider[0];
}

// The only pointer stays in the block's last page, past its new end.
STEP shrink_a_mapped_block()
{
	auto block = (void *volatile *)malloc(1 << 20);
	block[(600 << 10) / 8 + 5] = malloc(1001);
	kept[3] = realloc((void *)block, 600 << 10);
}

// Each piece of a large free chunk starts with links to its own header, which is also the last
// word of the piece before.
STEP split_a_large_chunk()
{
	static void *volatile pieces[10];
	void *large = sink = malloc(50000);
	pieces[0] = malloc(3000);
	free(large);
	for (int i = 1; i < 10; i++) {
		sink = malloc(118);
		free(sink = malloc(100000)); // sorts the rest into its bin
		pieces[i] = malloc(120);
	}
	sink = nullptr;
}

STEP scrub()
{
	char pad[32768];
	explicit_bzero(pad, sizeof(pad));
}

int main()
{
	empty_arrays();
	shrink_a_mapped_block();
	split_a_large_chunk();
	scrub();
}
