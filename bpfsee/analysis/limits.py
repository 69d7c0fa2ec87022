"""Default sizes of the kernel's tables. Each takes 16 bytes an entry at once, the rest with use."""

MAX_ROWS = 1 << 18
MAX_STACKS = 1 << 18
MAX_BLOCKS = 1 << 21
LARGEST_TABLE = 1 << 27  # the kernel's limit
