"""Each engine turns a running target into plain records."""
