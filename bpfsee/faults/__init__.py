"""Fault plans, runs under the shim, and the hunt."""
