/* The kernel's short names for integers, so that a program can share headers with bpf/. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/cdefs.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int32_t s32;
typedef int64_t s64;
