"""Default sizes of the kernel's tables. Each takes 16 bytes an entry at once, the rest with use."""

MAX_ROWS = 1 << 18
MAX_STACKS = 1 << 18
MAX_BLOCKS = 1 << 21
LARGEST_TABLE = 1 << 27  # the kernel's limit
MAX_PAUSE_SECONDS = 0.5  # of a running process, for a scan of its heap
