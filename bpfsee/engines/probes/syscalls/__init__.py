"""`bpfsee syscalls`: system calls, with their errors, stacks, files and sockets."""
