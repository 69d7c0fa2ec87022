"""The AArch64 architecture."""
