"""System calls: their names, which are asked for, and their rows."""
