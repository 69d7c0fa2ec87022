"""Records from inside a launched command, through a preloaded library. It needs no privileges."""
