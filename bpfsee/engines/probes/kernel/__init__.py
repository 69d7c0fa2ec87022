"""The only code that touches BCC and the bpf system call."""
