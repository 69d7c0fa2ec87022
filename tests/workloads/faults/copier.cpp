// Copies ./input to ./out, and checks the copy only if it has a second argument.
#include <fstream>
#include <string>

int main(int argc, char **)
{
    std::ifstream in("input");
    std::ofstream out("out");
    if (!in || !out)
        return 1;
    for (std::string line; std::getline(in, line);) /* copier */
        out << line << '\n';
    out.close();
    return !out || (argc > 2 && in.bad());
}
