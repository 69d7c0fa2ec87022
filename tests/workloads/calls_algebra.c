/* Calls LAPACK, which calls BLAS, and PCRE2. */
#include "calls_expect.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

double ddot_(int *, double *, int *, double *, int *);
void dgesv_(int *, int *, double *, int *, int *, double *, int *, int *);

int main(void)
{
    int two = 2, one = 1, pivots[2], error;
    TIMES(3) {
        double matrix[] = {2, 1, 1, 3}, vector[] = {3, 5};
        CALL(ddot_, &two, matrix, &one, vector, &one);
        DO(dgesv_, &two, &one, matrix, &two, pivots, vector, &two, &error);
    }
    size_t at;
    pcre2_code *code = CALL(pcre2_compile_8, (PCRE2_SPTR) "a.*b", 4, 0, &error, &at, NULL);
    pcre2_match_data *data = CALL(pcre2_match_data_create_from_pattern_8, code, NULL);
    TIMES(7) CHECK(CALL(pcre2_match_8, code, (PCRE2_SPTR) "xaab", 4, 0, 0, data, NULL) == 1);
    DO(pcre2_match_data_free_8, data);
    DO(pcre2_code_free_8, code);
}
