"""Reads AArch64 code. Every instruction is one word, so the few that matter are told by masks."""
