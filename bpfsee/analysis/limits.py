"""The default limits of a trace."""

# Sizes of the kernel's tables. Each takes 16 bytes an entry at once, and the rest with use.
MAX_ROWS = 1 << 18
MAX_STACKS = 1 << 18
MAX_BLOCKS = 1 << 21
LARGEST_TABLE = 1 << 27  # the kernel's limit
ATTACHED_OVERHEAD_PERCENT = 10  # the default of --max-overhead for running processes
MAX_PAUSE_SECONDS = 0.5  # of a running process, for a scan of its heap
# A block that is freed this soon after a scan was in use, though its pointer was in a pipe.
GRACE_NS = 100_000_000
