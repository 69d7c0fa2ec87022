"""Kernel maps in, results out."""
