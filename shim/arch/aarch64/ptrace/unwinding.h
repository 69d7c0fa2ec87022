/* The BPF programs' own way from a frame to its caller. `registers` begins as `struct pt_regs`. */
#pragma once

#include "../../../../bpf/arch/aarch64/unwinding.h"
