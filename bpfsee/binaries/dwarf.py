"""Source positions and inlined calls, from libdw. It maps files, so use it only in a Worker."""

import bisect
import ctypes
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from bpfsee.binaries.debug_files import DebugFiles
from bpfsee.binaries.elfutils import POINTER, function
from bpfsee.binaries.names import is_mangled

_TAG_INLINED = 0x1D
_TAGS_WITH_CODE = {0x0B, _TAG_INLINED, 0x25, 0x32}  # and lexical, catch and try blocks
_AT_NAME, _AT_COMP_DIR, _AT_CALL_FILE, _AT_CALL_LINE = 0x03, 0x1B, 0x58, 0x59
_AT_LINKAGE_NAMES = (0x6E, 0x2007)
_AT_DWO_NAMES = (0x76, 0x2130)

_UNREADABLE = "is damaged, or too new for this libdw (zstd takes elfutils 0.189)"
_SPLIT_IS_MISSING = "lacks a split part, in a .dwo file"
_OVERLAPPED = "mixes its lines with those of code that the linker discarded"

_Die = ctypes.c_uint64 * 4
_Visitor = ctypes.CFUNCTYPE(ctypes.c_int, POINTER, POINTER)
_WORD = ctypes.c_uint64

_tag = function("dwarf_tag", ctypes.c_int)
_child = function("dwarf_child", ctypes.c_int)
_sibling = function("dwarf_siblingof", ctypes.c_int)
_next_range = function("dwarf_ranges", ctypes.c_ssize_t)
_attribute = function("dwarf_attr_integrate", POINTER)
_form_string = function("dwarf_formstring", ctypes.c_char_p, POINTER)
_form_number = function("dwarf_formudata", ctypes.c_int, POINTER, POINTER)

_found_attribute = (_WORD * 3)()
_base, _low, _high = _WORD(), _WORD(), _WORD()
_RANGE_OUT = ctypes.byref(_base), ctypes.byref(_low), ctypes.byref(_high)


class Position(NamedTuple):
    symbol: str | None
    file: str | None
    line: int | None


class Dwarf:
    """libdw fails quietly, so `trouble` says what answers have lacked."""

    def __init__(self, files: DebugFiles) -> None:
        begin = function("dwarf_begin", POINTER)
        self._handle = POINTER(begin(files.main.fd, 0))
        if self._handle and files.shared:
            shared = POINTER(begin(files.shared.fd, 0))
            function("dwarf_setalt", None)(self._handle, shared)
            self._handle = self._handle if shared else shared
        self._path = os.readlink(f"/proc/self/fd/{files.main.fd}")
        self._units: dict[int, _Unit] = {}
        self.trouble = None if next(self._unit_dies(), None) else _UNREADABLE

    def positions(self, address: int) -> list[Position]:
        """Innermost first; all but the last are inlined. Empty if the address isn't described."""
        die = _Die()
        is_indexed = function("dwarf_addrdie", POINTER)(self._handle, _WORD(address), die)
        if not is_indexed or address < self._unit(die).discarded_end:
            scope = self._unit_ranges.at(address)
            if scope is None:
                return []
            die = scope.die
        unit = self._unit(die)
        innermost, *outer = positions = unit.positions(address)
        self.trouble = self.trouble or unit.trouble
        if address < unit.discarded_end:  # libdw has sorted the rows of both together
            self.trouble = self.trouble or _OVERLAPPED
            return [Position(innermost.symbol, None, None), *outer]
        return positions

    def _unit(self, die: Any) -> "_Unit":
        if die[0] not in self._units:
            self._units[die[0]] = _Unit(die, self._path)
        return self._units[die[0]]

    @cached_property
    def _unit_ranges(self) -> "_Ranges":
        """For files without .debug_aranges, which clang leaves out."""
        return _Ranges(self._unit_dies())

    def _unit_dies(self) -> Iterator[Any]:
        unit, die = POINTER(), _Die()
        advance = function("dwarf_get_units", ctypes.c_int)
        while not advance(self._handle, unit, ctypes.byref(unit), None, None, die, None):
            yield _Die.from_buffer_copy(die)


class _Unit:
    def __init__(self, die: Any, debug_path: str) -> None:
        self._die = die
        self._folder = _text(die, _AT_COMP_DIR) or ""
        self._paths: dict[bytes | None, str | None] = {None: None}
        self._files = POINTER()
        failed = function("dwarf_getsrcfiles", ctypes.c_int)(die, ctypes.byref(self._files), None)
        self.trouble = _UNREADABLE if failed else None
        split_name = _text(die, *_AT_DWO_NAMES)
        split = self._split_part(split_name, debug_path) if split_name else None
        if split_name and not split:
            self.trouble = _SPLIT_IS_MISSING
        self._functions = _Ranges(_function_dies(split or die))
        self.discarded_end = self._functions.discarded_end

    def positions(self, address: int) -> list[Position]:
        positions = []
        scope = self._functions.at(address)
        symbol = scope.symbol if scope else None
        while scope and (scope := scope.inner.at(address)):
            if scope.call:
                file, line = scope.call
                positions.append(Position(symbol, self._numbered_file(file), line or None))
                symbol = scope.symbol
        row = POINTER(function("dwarf_getsrc_die", POINTER)(self._die, _WORD(address)))
        number = ctypes.c_int()
        function("dwarf_lineno", ctypes.c_int)(row, ctypes.byref(number))
        name = function("dwarf_linesrc", ctypes.c_char_p)(row, None, None)
        return [Position(symbol, self._path(name), number.value or None), *reversed(positions)]

    def _numbered_file(self, number: int | None) -> str | None:
        if number is None:
            return None
        get = function("dwarf_filesrc", ctypes.c_char_p)
        return self._path(get(self._files, _WORD(number), None, None))

    def _path(self, raw: bytes | None) -> str | None:
        if raw not in self._paths:
            name = (raw or b"").decode(errors="replace")
            is_whole = name.startswith(self._folder + "/")
            self._paths[raw] = os.path.normpath(
                os.path.join("" if is_whole else self._folder, name)
            )
        return self._paths[raw]

    def _split_part(self, name: str, debug_path: str) -> Any:
        """The unit in a .dwo file, if every place where libdw would look is safe to open."""
        beside = os.path.dirname(debug_path)
        places = [os.path.join(beside, folder, name) for folder in ("", self._folder)]
        if any(os.path.exists(p) and not os.path.isfile(p) for p in [*places, debug_path + ".dwp"]):
            return None
        part = _Die()
        describe = function("dwarf_cu_info", ctypes.c_int)
        describe(POINTER(self._die[1]), None, None, None, part, None, None, None)
        return part if part[0] else None


class _Scope:
    """A function, a block or an inlined call. Its insides are read when an address falls in it."""

    def __init__(self, die: Any) -> None:
        self.die = die

    @cached_property
    def inner(self) -> "_Ranges":
        return _Ranges(_children_with_code(self.die))

    @cached_property
    def symbol(self) -> str | None:
        # A linkage name that isn't mangled is an internal alias, such as __GI_strlen.
        linkage = _text(self.die, *_AT_LINKAGE_NAMES)
        return linkage if linkage and is_mangled(linkage) else _text(self.die, _AT_NAME)

    @cached_property
    def call(self) -> tuple[int | None, int | None] | None:
        if _tag(self.die) != _TAG_INLINED:
            return None
        return _number(self.die, _AT_CALL_FILE), _number(self.die, _AT_CALL_LINE)


class _Ranges:
    """Sibling entries, by the addresses that they cover."""

    def __init__(self, dies: Iterable[Any]) -> None:
        self._ranges = []
        self.discarded_end = 0  # a linker leaves the functions that it discards at 0
        for die in dies:
            scope = _Scope(die)
            cursor = 0
            while (cursor := _next_range(die, _WORD(cursor), *_RANGE_OUT)) > 0:
                if not _low.value:
                    self.discarded_end = max(self.discarded_end, _high.value)
                elif _low.value < _high.value:
                    self._ranges.append((_low.value, _high.value, scope))
        self._ranges.sort(key=lambda each: each[:2])
        self._starts = [start for start, _, _ in self._ranges]

    def at(self, address: int) -> _Scope | None:
        index = bisect.bisect_right(self._starts, address) - 1
        return self._ranges[index][2] if index >= 0 and address < self._ranges[index][1] else None


def _function_dies(unit: Any) -> list[Any]:
    dies = []

    def keep(die: int, _: None) -> int:
        dies.append(_Die.from_buffer_copy(_Die.from_address(die)))
        return 0

    function("dwarf_getfuncs", ctypes.c_ssize_t)(unit, _Visitor(keep), None, _WORD(0))
    return dies


def _children_with_code(parent: Any) -> Iterator[Any]:
    die = _Die()
    finished = _child(parent, die)
    while not finished:
        if _tag(die) in _TAGS_WITH_CODE:
            yield _Die.from_buffer_copy(die)
        finished = _sibling(die, die)


def _text(die: Any, *attributes: int) -> str | None:
    for attribute in attributes:
        if text := _form_string(_attribute(die, attribute, _found_attribute)):
            return str(text.decode(errors="replace"))
    return None


def _number(die: Any, attribute: int) -> int | None:
    value = _WORD()
    failed = _form_number(_attribute(die, attribute, _found_attribute), ctypes.byref(value))
    return None if failed else value.value
