// Leaves blocks in every state. A block's size tells which: size / 1000 is 1 for lost,
// 2 for indirect, 3 for possible and 4 for reachable.
#include <cstdlib>
#include <cstring>
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#define STEP __attribute__((noinline)) static void

static void *volatile globals[64], *volatile sink;
static __thread void *volatile per_thread;
static int used;
static sem_t ready;

static void **block(size_t size, void *first = nullptr)
{
	auto made = (void **)(sink = calloc(1, size));
	*(void *volatile *)made = first;
	sink = nullptr;
	return made;
}

static void keep(void *pointer, size_t offset = 0) { globals[used++] = (char *)pointer + offset; }

STEP scrub()
{
	char pad[32768];
	explicit_bzero(pad, sizeof(pad));
}

struct Left { virtual ~Left() {} };
struct Right { virtual ~Right() {} };
struct Both : Left, Right { char pad[4080]; };
struct Element { ~Element() { sink = nullptr; } char pad[100]; };

STEP shapes()
{
	block(1001, block(2001, block(2002)));
	void **ring = block(1002);
	*ring = block(2003, ring);
	void **itself = block(1003);
	*itself = itself;
	block(1004, block(2004) + 5);
	keep(block(4001, block(4002)));
	keep(block(3001, block(3002)), 40);
	keep(block(1005), 1005);
	keep(malloc(0));

	keep(static_cast<Right *>(new Both));
	keep(new Element[41]);
	keep(block(4008, (void *)4000), 8);
	keep(block(3008, (void *)7), 8);
	void **string = block(4025, (void *)10);
	string[1] = (void *)4000;
	keep(string, 24);

	*(void **)mmap(nullptr, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = block(4003);
	*(void **)mmap(nullptr, 4096, 3, MAP_SHARED | MAP_ANONYMOUS, -1, 0) = block(4004);
	block(1 << 20, block(2005));
	per_thread = block(4005);
	*(void **)sbrk(4096) = block(4006);
	for (int i = 0; i < 60; i++) // makes the heap grow past the foreign sbrk
		keep(block(4007, globals[--used]));
}

// Freed chunks of every sort, each with the last pointer to a block.
STEP stale()
{
	void **holders[36];
	for (int i = 0; i < 36; i++) {
		holders[i] = block(i < 20 ? 64 : i < 30 ? 200 : 5000);
		holders[i][5] = block(1006);
	}
	asm volatile("" : : "r"(holders) : "memory");
	for (auto holder : holders)
		free(holder);
}

STEP beside_the_top() { block(1016 + 16 * 20); }

__attribute__((zero_call_used_regs("all"))) STEP deep()
{
	void *volatile pad[2000];
	pad[0] = block(1007);
	(void)pad;
}

static void *finishing(void *)
{
	per_thread = block(1008);
	stale();
	return nullptr;
}

static void *staying(void *)
{
	void *volatile local = block(4009);
	per_thread = block(4010);
	stale();
	scrub();
	deep();
	sem_post(&ready);
	while (local)
		pause();
	return nullptr;
}

STEP threads()
{
	pthread_t thread;
	pthread_create(&thread, nullptr, staying, nullptr);
	sem_wait(&ready);
	pthread_create(&thread, nullptr, finishing, block(1009));
	pthread_join(thread, nullptr);
}

int main()
{
	shapes();
	threads();
	stale();
	beside_the_top();
	scrub();
}
