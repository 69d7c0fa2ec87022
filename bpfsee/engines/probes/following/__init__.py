"""Follows processes through fork, exec and dlopen, and keeps their probes linked."""
