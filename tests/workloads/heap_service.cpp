// Builds a heap whose contents are known, says "ready", and then obeys one letter from each line:
// g grows the cache, t calls malloc_trim, d damages a header, and a aborts.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#define STEP __attribute__((noinline)) static void

namespace shop {
struct Entry { virtual ~Entry() {} Entry *next; char pad[168]; };
struct Order { virtual ~Order() {} char *note; char pad[100]; };
}

shop::Entry *cache;
static void *volatile sink, *volatile large[3], *volatile pins[2000], *volatile middle;
static sem_t ready;

STEP scrub()
{
	char pad[32768];
	explicit_bzero(pad, sizeof(pad));
}

STEP grow(int count)
{
	while (count--) {
		auto entry = new shop::Entry();
		entry->next = cache;
		cache = entry;
	}
}

STEP lose()
{
	for (int i = 0; i < 7; i++) {
		auto order = new shop::Order();
		order->note = strcpy((char *)calloc(1, 296), "password=hunter2");
		sink = order;
	}
	sink = calloc(1, 1 << 20);
	middle = (char *)calloc(1, 3000) + 1000;
}

// Free chunks in the thread's cache, in fast bins and in bins, with pointers left in them.
STEP fragment(int first)
{
	void **volatile freed[1000];
	for (int i = 0; i < 1000; i++) {
		size_t size = i % 2 ? 56 : 40000;
		freed[i] = (void **)memset(malloc(size), 1, size);
		pins[first + i] = calloc(1, 72);
	}
	freed[1][5] = freed[998][5] = freed[999][5] = calloc(1, 1000);
	for (int i = 0; i < 1000; i++)
		free(freed[i]);
}

STEP fill_a_fast_bin()
{
	void **list = nullptr, **next;
	for (int i = 0; i < 3000; i++) {
		next = (void **)(sink = malloc(24));
		*next = list;
		list = next;
	}
	for (; list; list = next) {
		next = (void **)*list;
		free(list);
	}
}

static void *work(void *)
{
	void *volatile local = calloc(1, 5000);
	char deep[1 << 20];
	explicit_bzero(deep, sizeof(deep));
	fragment(1000);
	scrub();
	sem_post(&ready);
	while (local)
		pause();
	return nullptr;
}

STEP build()
{
	pthread_t thread;
	grow(900);
	large[0] = memset(malloc(3 << 20), 1, 3 << 20);
	large[1] = aligned_alloc(1 << 16, 1 << 20);
	large[2] = aligned_alloc(64, 1 << 21);
	lose();
	memset(mmap(nullptr, 5 << 20, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 5 << 20);
	memset(mmap(nullptr, 2 << 20, 3, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 1, 2 << 20);
	pthread_create(&thread, nullptr, work, nullptr);
	pthread_setname_np(thread, "worker");
	sem_wait(&ready);
	fragment(0);
	fill_a_fast_bin();
	sink = nullptr;
}

int main()
{
	char line[2];
	build();
	scrub();
	while (write(1, "ready\n", 6) == 6 && read(0, line, 2) == 2) {
		if (*line == 'g')
			grow(100);
		if (*line == 't')
			malloc_trim(0);
		if (*line == 'd')
			memset(cache->next->pad + (sink ? 0 : 160), 'x', 16);
		if (*line == 'a')
			abort();
	}
	_exit(0);
}
