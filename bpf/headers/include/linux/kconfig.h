/* This folder stands in for the kernel's headers. Struct offsets come from its BTF instead. */
#define CONFIG_BPF_SYSCALL 1
