// Greets one client on loopback. It prints its port first.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, (void *)&address, size) || listen(listener, 1) ||
        getsockname(listener, (void *)&address, &size))
        return 1;
    if (printf("%d\n", ntohs(address.sin_port)) < 0 || fflush(stdout))
        return 1;
    int client = accept(listener, NULL, NULL);
    if (client < 0)
        return 1;
    for (const char *rest = "hello\n"; *rest;) {
        ssize_t sent = write(client, rest, __builtin_strlen(rest)); // the culprit
        if (sent < 0)
            return 1;
        if (getenv("BUGGY"))
            break;
        rest += sent;
    }
}
