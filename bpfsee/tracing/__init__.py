"""Runs a trace: follows a target, keeps its probes in place, and feeds a collector."""
