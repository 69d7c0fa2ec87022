/* What each stubs.S under arch/ shares with the C code that counts calls. */
#pragma once

#define STUB_BYTES 16
#define MAX_FUNCTIONS 32768
#define PLAIN_STUB_BYTES 128
#define MAX_PLAIN 63
#define RETURN_STUBS 16384
#define FUNCTION_SHIFT 48 /* The loader maps no code above this. */
#define QUICK_BUCKETS 2048
#define QUICK_VOLUME 3 /* A quick call adds up this argument, as memcpy needs. */

/* Offsets and values, which the C code checks. */
#define THREAD_QUICK_ROW 0
#define THREAD_LATEST_SLOT 8
#define THREAD_PLAIN_ROWS 704
#define THREAD_QUICK_ROWS 1216
#define ROW_BYTES 8
#define QUICK_SITE_SHIFT 5
#define QUICK_TARGET 8
#define QUICK_STUB 16
#define QUICK_NUMBER 24
#define QUICK_NEXT 28

#ifndef __ASSEMBLER__

#include "call_machine.h"

extern const char entry_stubs[], plain_stubs[], return_stubs[], site_frame[];

#endif
