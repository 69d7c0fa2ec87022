// Every call into libc comes from the standard library, on behalf of one of two functions.
#include <iostream>
#include <vector>

static std::vector<int> *volatile kept;

__attribute__((noinline)) void make_lists()
{
    for (int round = 0; round < 100; round++)
        kept = new std::vector<int>(round + 1);
}

__attribute__((noinline)) void say_hello()
{
    for (int round = 0; round < 3; round++)
        std::cout << "hello" << std::endl;
}

int main()
{
    std::ios::sync_with_stdio(false);
    make_lists();
    say_hello();
}
