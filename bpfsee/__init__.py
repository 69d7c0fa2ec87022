"""See how a program uses libc and the kernel, and find where it breaks."""

__version__ = "0.1.0"
