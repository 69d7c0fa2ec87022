/* Builds for any ABI. */
#include <stdio.h>
#include <time.h>

int main(void) { return printf("%d\n", time(NULL) > 0) != 2; }
