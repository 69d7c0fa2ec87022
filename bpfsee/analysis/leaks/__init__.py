"""Heap blocks: their verdicts, stacks and suppressions."""
