/* The quirk inexact-math. It is only in a second build of the shim, which is linked with libm, so
 * that a program without this quirk sees none of these names, and one with it can't unload libm. */
#include "shim.h"

/* How far a result may move. Away from zero, some would leave the range that C gives them. */
enum freedom { FIXED, EITHER_WAY, TOWARDS_ZERO };

/* The direction follows from the seed and the value, so f(x) still equals f(x). */
#define BEND(name, type, word)                                                                \
    static type name(type exact, enum freedom freedom)                                        \
    {                                                                                         \
        if (idle[F_LIBM] || !dice_for(F_LIBM))                                                \
            return exact;                                                                     \
        union { type value; word bits; } result = {exact};                                    \
        result.bits += freedom == EITHER_WAY && mix(state->plan.seed, result.bits) & 1 ? 1 : -1; \
        if (freedom == FIXED || !__builtin_isnormal(exact) || exact == 1 || exact == -1 ||    \
            !__builtin_isnormal(result.value))                                                \
            return exact;                                                                     \
        surprised(F_LIBM);                                                                    \
        return result.value;                                                                  \
    }
BEND(bend_double, double, uint64_t)
BEND(bend_float, float, uint32_t)

/* C fixes the results for zero, infinity and NaN. */
#define ORDINARY(x) ((x) != 0 && __builtin_isfinite(x))
#define NOT_ONE(x) ((x) != 1 && (x) != -1)

/* libm has two versions of many functions, which differ in how they report errors. A caller of
 * the first gets the first, and a caller of any later one gets the latest. */
#define LATER(id, name, version) __asm__(".symver wrap_" #id ", " #name "@GLIBC_" version);
#define BOTH_VERSIONS(type, name, parameters, body)                                           \
    WRAP_AS(type, old_##name, #name, "@", FIRST_GLIBC, LIST parameters)                       \
    {                                                                                         \
        __auto_type next = NEXT(old_##name);                                                  \
        body;                                                                                 \
    }                                                                                         \
    EXPORT type wrap_##name parameters;                                                       \
    LATER(name, name, "2.27") LATER(name, name, "2.29") LATER(name, name, "2.32")             \
    LATER(name, name, "2.35") LATER(name, name, "2.39") LATER(name, name, "2.43")             \
    REGISTER(name, #name, NULL);                                                              \
    type wrap_##name parameters                                                               \
    {                                                                                         \
        __auto_type next = NEXT(name);                                                        \
        body;                                                                                 \
    }

#define OF_ONE_AS(type, name, freedom) \
    BOTH_VERSIONS(type, name, (type x), return bend_##type(next(x), ORDINARY(x) ? freedom : FIXED))
#define OF_TWO_AS(type, name, freedom)             \
    BOTH_VERSIONS(type, name, (type x, type y),    \
                  return bend_##type(next(x, y), ORDINARY(x) && ORDINARY(y) ? freedom : FIXED))
#define OF_ONE(name, freedom) OF_ONE_AS(double, name, freedom) OF_ONE_AS(float, name##f, freedom)
#define OF_TWO(name, freedom) OF_TWO_AS(double, name, freedom) OF_TWO_AS(float, name##f, freedom)
#define FREE(name) OF_ONE(name, EITHER_WAY)

FREE(sin) FREE(cos) FREE(tan) FREE(sinh) FREE(cosh) FREE(tanh) FREE(asinh) FREE(acosh) FREE(atanh)
FREE(exp) FREE(exp2) FREE(exp10) FREE(expm1) FREE(cbrt) FREE(erf) FREE(tgamma)
FREE(log) FREE(log2) FREE(log10) FREE(log1p)
OF_ONE(asin, (NOT_ONE(x) ? TOWARDS_ZERO : FIXED))
OF_ONE(acos, (NOT_ONE(x) ? TOWARDS_ZERO : FIXED))
OF_ONE(atan, TOWARDS_ZERO)
OF_ONE(erfc, TOWARDS_ZERO)
OF_TWO(atan2, TOWARDS_ZERO)
OF_TWO(pow, (y != 1 ? EITHER_WAY : FIXED))
OF_TWO(hypot, EITHER_WAY)

/* Compilers turn the sine and cosine of one angle into a call of this. */
#define SINCOS(type, name)                                                  \
    BOTH_VERSIONS(void, name, (type x, type *sine, type *cosine),           \
                  next(x, sine, cosine);                                    \
                  *sine = bend_##type(*sine, EITHER_WAY);                   \
                  *cosine = bend_##type(*cosine, EITHER_WAY))
SINCOS(double, sincos)
SINCOS(float, sincosf)
