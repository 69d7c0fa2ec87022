"""Function names: which symbol covers an address, and how to write it for people."""

import ctypes
import functools
import re
from collections.abc import Iterable

import numpy as np

from bpfsee.binaries.tables import SymbolTable

_CLONE_SUFFIXES = re.compile(
    r"(\.(cold|part|isra|constprop|lto_priv|localalias|llvm|__uniq)(\.\d+)?)+$"
)
_RUST = re.compile(r"_R[A-Z]|_ZN.*17h[0-9a-f]{16}E(\.|$)")


class FunctionIndex:
    def __init__(self, table: SymbolTable) -> None:
        self._table = table
        entries = table.function_entries()
        self._entries = entries[np.argsort(entries["address"])]
        self._starts = self._entries["address"].astype(np.int64)
        self._ends = self._starts + np.maximum(self._entries["size"].astype(np.int64), 1)
        self._reach = np.maximum.accumulate(self._ends)

    def covering(self, address: int) -> list[tuple[str, bool]]:
        """The names of the innermost function around an address, and whether each is local."""
        first = int(self._reach.searchsorted(address, "right"))
        stop = int(self._starts.searchsorted(address, "right"))
        inside = self._entries[first:stop][self._ends[first:stop] > address].tolist()
        return [
            (self._table.name(name), info >> 4 == 0)
            for name, info, _, _, start, _ in inside
            if start == inside[-1][4]
        ]


def public_name(aliases: Iterable[tuple[str, bool]], source_name: str | None) -> str | None:
    """Of several names for one function, the one that a caller would have written."""

    def obscurity(alias: tuple[str, bool]) -> tuple[object, ...]:
        name, is_local = alias
        underscores = len(name) - len(name.lstrip("_"))
        return name.startswith("__GI_"), underscores, is_local, name != source_name, len(name), name

    name, _ = min(aliases, key=obscurity, default=("", False))
    return plain_symbol(name) or None


def plain_symbol(symbol: str) -> str:
    """Without the marks of a compiler's partial copies, or of glibc's internal aliases."""
    return _CLONE_SUFFIXES.sub("", symbol).removeprefix("__GI_")


def is_mangled(symbol: str) -> bool:
    return symbol.startswith(("_Z", "_R"))


@functools.cache
def demangle(symbol: str) -> str:
    if _RUST.match(symbol):
        import multi_demangle

        return str(multi_demangle.demangle_symbol(symbol))
    if not symbol.startswith("_Z"):
        return symbol
    runtime = _cxx_runtime()
    text = ctypes.c_char_p(runtime.__cxa_demangle(symbol.encode(), None, None, None))
    name = text.value
    runtime.free(text)
    return name.decode(errors="replace") if name else symbol


@functools.cache
def _cxx_runtime() -> ctypes.CDLL:
    """It spells C++ names as gdb and valgrind do."""
    runtime = ctypes.CDLL("libstdc++.so.6")
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    return runtime
