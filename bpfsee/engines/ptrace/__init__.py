"""Counts a launched command's system calls with ptrace, which needs no privileges."""
