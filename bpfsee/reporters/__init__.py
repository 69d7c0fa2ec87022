"""Results in, one format out. Nothing here needs root or BCC."""
