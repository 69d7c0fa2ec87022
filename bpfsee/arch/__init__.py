"""All knowledge of a CPU. Each architecture is one folder."""
