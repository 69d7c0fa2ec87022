// Uses iostreams, locales, threads and exceptions cleanly. With an argument, it also loses blocks
// of 1xxx bytes by each kind of `new`, after one has thrown.
#include <cstdio>
#include <fstream>
#include <iostream>
#include <locale>
#include <map>
#include <memory>
#include <sstream>
#include <thread>
#include <vector>

struct First {
    virtual ~First() = default;
    long a = 0;
};
struct Second {
    virtual ~Second() = default;
    long b = 0;
};
struct Both : First, Second {
    char rest[4000];
};
struct alignas(128) Wide {
    char content[1152];
};

static void *volatile sink;
static volatile size_t huge = size_t(1) << 60;
Second *volatile by_second_base;

namespace shop {
template <int size> struct Basket {
    [[gnu::noinline]] static void fill() { sink = new Basket, sink = nullptr; }
    char content[size];
};
} // namespace shop

[[gnu::noinline]] static void fail_deep_down()
{
    volatile char room[3000];
    room[0] = 0;
    sink = new char[huge];
    room[1] = room[0];
}

[[gnu::noinline]] static void lose_deeper_down()
{
    volatile char room[40000];
    room[0] = 0;
    shop::Basket<1001>::fill();
    sink = new char[1002];
    sink = new (std::nothrow) char[1003];
    sink = new Wide;
    sink = new (std::nothrow) char[huge];
    room[1] = room[0];
}

int main(int argc, char **)
{
    std::locale::global(std::locale("C.UTF-8"));
    std::vector<std::thread> threads;
    for (int i = 0; i < 4; i++)
        threads.emplace_back([i] {
            thread_local std::map<int, std::string> names;
            std::ostringstream text;
            text << i << " is a number that makes this string long";
            names[i] = text.str();
            std::ifstream("/etc/passwd") >> names[-1];
            sink = std::make_unique<Wide[]>(3).get();
        });
    for (auto &thread : threads)
        thread.join();
    by_second_base = new Both;
    std::cout << 1.5 << std::endl;
    std::printf("done\n");
    if (argc > 1) {
        try {
            fail_deep_down();
        } catch (const std::bad_alloc &) {
        }
        lose_deeper_down();
    }
    sink = nullptr;
}
