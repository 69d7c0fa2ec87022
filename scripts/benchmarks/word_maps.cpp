// Two threads each index a file's words in standard containers.
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

static void index_words(const char *path)
{
    std::ifstream file(path);
    std::map<std::string, std::vector<std::string>> lines_of;
    std::string line, word;
    for (int count = 0; count < 150000 && std::getline(file, line); count++)
        for (std::istringstream words(line); words >> word;)
            lines_of[word].push_back(line);
}

int main(int, char **arguments)
{
    std::thread other(index_words, arguments[1]);
    index_words(arguments[1]);
    other.join();
}
