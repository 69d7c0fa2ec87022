"""Tells the frames of allocators and standard libraries from the user's own."""

import posixpath
import re

from bpfsee.results.common import Frame, Stack

ALLOCATORS = ("malloc", "calloc", "realloc", "aligned_alloc", "posix_memalign", "memalign")

_TOOLCHAIN_FILE = re.compile(
    r"^(?:/usr/include/|/rustc/|/rust/deps/|/usr/src/rustc)|/include/c\+\+/|/rustlib/src/rust/"
    r"|/go[-\d.]*/src/(?:bufio|fmt|internal|io|net|os|runtime|syscall)/"
)
# A name that ends in parameters is C++, where `core` and `alloc` are anyone's to use.
_TOOLCHAIN_NAME = re.compile(
    r"(?:std|__gnu_cxx|<str>)::|__rust_|__rdl_"
    r"|[<&]*(?:std|core|alloc|hashbrown)::(?!.*\)(?: const)?$)"
)


def is_from_toolchain(frame: Frame) -> bool:
    """Library code that was compiled into the program: templates, generics, headers' wrappers."""
    if frame.file:
        return bool(_TOOLCHAIN_FILE.search(frame.file))
    return bool(_TOOLCHAIN_NAME.match(frame.function or ""))


def is_own(frame: Frame) -> bool:
    name = frame.function or ""
    if name in ALLOCATORS or name.startswith("operator new") or is_from_toolchain(frame):
        return False
    return not posixpath.basename(frame.module or "").startswith(("libc.so", "libstdc++"))


def own_frames(stack: Stack) -> Stack:
    """Also leaves out the libc of a static program: it has no lines, where the rest has."""
    own = tuple(filter(is_own, stack))
    with_lines = {frame.module for frame in own if frame.file}
    return tuple(frame for frame in own if frame.file or frame.module not in with_lines)
