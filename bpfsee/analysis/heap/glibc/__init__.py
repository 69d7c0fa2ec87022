"""glibc's malloc, read from memory by its shape, since libc may have no symbols."""
