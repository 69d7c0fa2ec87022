"""Library calls: which functions are asked for, and what can be said of each."""
