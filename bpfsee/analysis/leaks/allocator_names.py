"""The names of the functions through which allocators make and free blocks, for every engine."""

import itertools
from typing import NamedTuple


class Arguments(NamedTuple):
    """Which argument is which, counted from 1."""

    size: int = 0
    count_: int = 0
    old: int = 0
    result_at: int = 0


PREFIXED_MALLOCS = (
    *("je_malloc", "je_mallocx", "_rjem_malloc", "_rjem_mallocx"),
    *("tc_malloc", "mi_malloc", "mi_malloc_aligned"),
)
PREFIXES = ("je_", "_rjem_", "tc_", "mi_")

_PREFIX = "|" + "|".join(PREFIXES)
_VARIANT = "|_small|_aligned|_aligned_at|_nothrow|_aligned_nothrow|_skip_new_handler"
_HEAP = "mi_heap_|mi_theap_"  # mimalloc's functions that take a heap first
_OVERLOAD = "|St11align_val_t |RKSt9nothrow_t"  # Placement forms allocate nothing.
# A name is made of one choice from each of the parts, which spaces divide.
_FORMS = (
    (f"{_PREFIX} malloc|mallocx|valloc|pvalloc {_VARIANT}", Arguments(1)),
    (f"mi_ zalloc|umalloc|uzalloc {_VARIANT}", Arguments(1)),
    (f"_Znwm|_Znam {_OVERLOAD}", Arguments(1)),
    (f"tc_|mi_ new|newarray {_VARIANT}", Arguments(1)),
    (f"{_PREFIX} calloc {_VARIANT}", Arguments(1, 2)),
    ("mi_ mallocn|new_n|ucalloc", Arguments(1, 2)),
    (f"{_PREFIX} memalign|aligned_alloc", Arguments(2)),
    (f"{_PREFIX} posix_memalign", Arguments(3, result_at=1)),
    (f"{_PREFIX} realloc|reallocf|rallocx {_VARIANT}", Arguments(2, old=1)),
    (f"mi_rezalloc {_VARIANT}", Arguments(2, old=1)),
    ("mi_ new_realloc|urealloc", Arguments(2, old=1)),
    (f"{_PREFIX} reallocarray", Arguments(2, 3, old=1)),
    ("mi_ reallocn|new_reallocn", Arguments(2, 3, old=1)),
    (f"mi_ |aligned_|aligned_offset_ recalloc {_VARIANT}", Arguments(2, 3, old=1)),
    (f"{_HEAP} malloc|zalloc {_VARIANT}", Arguments(2)),
    (f"{_HEAP} alloc_new", Arguments(2)),
    (f"{_HEAP} calloc {_VARIANT}", Arguments(2, 3)),
    (f"{_HEAP} mallocn|alloc_new_n", Arguments(2, 3)),
    (f"{_HEAP} realloc|reallocf|rezalloc {_VARIANT}", Arguments(3, old=2)),
    (f"{_HEAP} recalloc {_VARIANT}", Arguments(3, 4, old=2)),
    (f"{_HEAP} reallocn", Arguments(3, 4, old=2)),
    (f"{_PREFIX} free |_size|_sized|_small|_aligned|_size_aligned|_aligned_sized", None),
    (f"{_PREFIX} cfree|dallocx|sdallocx", None),
    ("mi_ufree", None),
    (f"_ZdlPv|_ZdaPv |m {_OVERLOAD}", None),
    ("tc_delete |array |_sized |_aligned |_nothrow", None),
)
# None stands for a function that frees its first argument.
FUNCTIONS: dict[str, Arguments | None] = {
    "".join(choices): arguments
    for form, arguments in _FORMS
    for choices in itertools.product(*(part.split("|") for part in form.split(" ")))
}
