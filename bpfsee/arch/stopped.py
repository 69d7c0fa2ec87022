"""What each architecture's `Registers` needs of a stopped thread."""

import ctypes
from typing import Any, Protocol, TypeAlias

GENERAL_SET = 1  # NT_PRSTATUS

Place: TypeAlias = "ctypes.Structure | ctypes.Array[Any]"


class Stopped(Protocol):
    tid: int

    def read_set(self, which: int, place: Place) -> None: ...

    def write_set(self, which: int, place: Place) -> None: ...

    def read(self, address: int, size: int) -> bytes: ...
