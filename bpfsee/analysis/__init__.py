"""Turns records into results. It knows nothing of BPF, and needs no root."""
