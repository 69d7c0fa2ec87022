"""Library calls: counted exactly with uprobes, or sampled."""
