"""Builds and finds the libraries and programs whose C source is under shim/."""
