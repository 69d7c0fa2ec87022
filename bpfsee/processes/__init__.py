"""Launching, attaching to and following processes."""
