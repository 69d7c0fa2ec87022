// Frees blocks with the right functions, and with an argument also with the wrong ones.
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

extern "C" {
void array_to_free() { free(new char[10]); }
void array_to_delete() { delete new char[10]; }
void malloc_to_delete() { delete strdup("text"); }
}

int main(int count, char **)
{
    for (int i = 0; i < 3; i++) {
        delete new int;
        delete[] new int[3];
        delete[] new (std::nothrow) int[3];
        free(strdup("text"));
        try {
            std::vector<std::string>(2, std::string(99, 'x')).at(5);
        } catch (const std::out_of_range &) {
        }
        if (count > 1) {
            array_to_free();
            array_to_delete();
            malloc_to_delete();
        }
    }
}
