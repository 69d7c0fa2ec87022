"""Fault plans, and runs under the shim or the supervisor."""
