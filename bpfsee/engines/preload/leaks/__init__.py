"""Reads what shim/record/leaks/ records, and hands it to the analysis of leaks."""
