"""Heap blocks: matched with their frees in the kernel, and judged by a scan."""
