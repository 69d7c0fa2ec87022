/* The BPF programs' own way from a frame to its caller. `registers` begins as `struct pt_regs`. */
#pragma once

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#include "../../../../bpf/arch/x86_64/unwinding.h"
