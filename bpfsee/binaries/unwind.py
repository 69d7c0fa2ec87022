"""The whole of a file's .eh_frame, as a table of the rules in arch/*/unwinding.py."""

import ctypes
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.arch import unwinding
from bpfsee.binaries.eh_frame import Fde
from bpfsee.binaries.elf import MAX_CODE_ADDRESS, Elf
from bpfsee.binaries.elfutils import POINTER, elf_handle, function
from bpfsee.binaries.worker import WorkerError, run_isolated
from bpfsee.linux import libc

ROW = np.dtype([("start", "<u4"), ("rule", "<u4")])
_DWARF_OP = struct.Struct("<8xqq8x")  # An operator comes before these operands.

# One row of an FDE: the instructions that change rules, then the one that advances the address.
_ROW_INSTRUCTIONS = re.compile(
    rb"""( (?: [\x00\x0a\x0b\x2d\xc0-\xff]
             | [\x06-\x08\x0d\x0e\x13\x2e\x80-\xbf] NUMBER
             | [\x05\x09\x0c\x11\x12\x14\x15\x2f] NUMBER NUMBER )* )
         ( \x02. | \x03.. | \x04.... | . | \Z )""".replace(
        b"NUMBER", rb"[\x80-\xff]{0,9}[\x00-\x7f]"
    ),
    re.VERBOSE | re.DOTALL,
)
_SHORT_ADVANCES = {bytes([0x40 + step]): step for step in range(1, 64)}


def unwind_rows(elf: Elf) -> NDArray[Any]:
    """Rows by address, each good until the next. Empty if there is no usable .eh_frame."""
    try:
        data = elf.cached(
            "unwind", lambda: run_isolated(lambda: read_unwind_rows(elf).tobytes(), elf)
        )
    except WorkerError:
        data = b""
    return np.frombuffer(data, ROW)


def read_unwind_rows(elf: Elf) -> NDArray[Any]:
    """A damaged file can crash libdw, so call it only in a Worker."""
    with elf_handle(elf.fd) as handle:
        table = _Table(_RuleReader(handle))
        covered = 0
        for fde in elf.read_fdes():
            if fde.start >= covered and fde.end < MAX_CODE_ADDRESS:
                table.add(fde)
                covered = fde.end
    return table.rows()


class _RuleReader:
    """Asks libdw, which interprets the instructions, for the rule at one address."""

    def __init__(self, handle: ctypes.c_void_p) -> None:
        self._cfi = POINTER(function("dwarf_getcfi_elf", POINTER)(handle))
        self._find = function("dwarf_cfi_addrframe", ctypes.c_int)
        self._info = function("dwarf_frame_info", ctypes.c_int)
        self._cfa = function("dwarf_frame_cfa", ctypes.c_int)
        self._register = function("dwarf_frame_register", ctypes.c_int)
        self._free = libc.free
        self._frame, self._end, self._is_signal = POINTER(), ctypes.c_uint64(), ctypes.c_bool()
        self._operators, self._count = POINTER(), ctypes.c_size_t()
        self._scratch = ctypes.create_string_buffer(3 * 32)
        self._expression_out = ctypes.byref(self._operators), ctypes.byref(self._count)
        self._info_out = None, ctypes.byref(self._end), ctypes.byref(self._is_signal)

    def read(self, address: int) -> tuple[int, int]:
        """The rule, and the address at which it ends (0 on failure)."""
        frame = self._frame
        if self._find(self._cfi, ctypes.c_uint64(address), ctypes.byref(frame)):
            return unwinding.Kind.UNKNOWN, 0
        self._info(frame, *self._info_out)
        rule = unwinding.Kind.SIGNAL if self._is_signal else self._pack()
        self._free(frame)
        return int(rule), self._end.value

    def _pack(self) -> int:
        return_address = self._saved(unwinding.RETURN_ADDRESS_COLUMN)
        if self._operators and not self._count:  # That is how libdw says "undefined".
            return unwinding.Kind.OUTERMOST
        cfa = self._expression(self._cfa(self._frame, *self._expression_out))
        frame_pointer = self._saved(unwinding.FRAME_POINTER_COLUMN)
        return unwinding.rule_from_dwarf(cfa, return_address, frame_pointer)

    def _saved(self, column: int) -> unwinding.Expression:
        """Where the caller's value of a register is."""
        failed = self._register(self._frame, column, self._scratch, *self._expression_out)
        return self._expression(failed)

    def _expression(self, failed: int) -> unwinding.Expression:
        if failed:
            self._count.value = 1
            return unwinding.Expression(b"?", [])
        raw = ctypes.string_at(self._operators, _DWARF_OP.size * self._count.value)
        return unwinding.Expression(raw[:: _DWARF_OP.size], list(_DWARF_OP.iter_unpack(raw)))


class _Table:
    """Most functions begin and end alike, so libdw is asked once for each instruction sequence."""

    def __init__(self, reader: _RuleReader) -> None:
        self._reader = reader
        self._starts: list[int] = []
        self._rules: list[int] = []
        # A trie for each CIE: a row's instructions -> (its rule, the trie of the rows after it)
        self._tries: dict[bytes, dict[bytes, Any]] = {}

    def add(self, fde: Fde) -> None:
        address = self._add_known_shapes(fde)
        for start, rule in self._read_each_row(address, fde.end):
            self._starts.append(start)
            self._rules.append(rule)
        self._starts.append(fde.end)
        self._rules.append(0)

    def _add_known_shapes(self, fde: Fde) -> int:
        """Returns the address of the first row with an unusual instruction."""
        address, end, cie, body = fde
        skipped = 1 + body[0] if cie.augmented and body else 0
        if not cie.code_alignment or skipped > 0x80:
            return address
        trie = self._tries.setdefault(cie.content, {})
        add_start, add_rule, unit = self._starts.append, self._rules.append, cie.code_alignment
        for changes, advance in _ROW_INSTRUCTIONS.findall(body, skipped):
            units = _SHORT_ADVANCES.get(advance) or int.from_bytes(advance[1:], "little")
            step = units * unit if advance else end - address
            if not step:
                break
            node = trie.get(changes)
            if node is None:
                rule, rule_end = self._reader.read(address)
                if rule_end != address + step:
                    break
                node = trie[changes] = (rule, {})
            rule, trie = node
            add_start(address)
            add_rule(rule)
            address += step
            if address >= end:
                break
        return address

    def _read_each_row(self, address: int, end: int) -> Iterator[tuple[int, int]]:
        while address < end:
            rule, following = self._reader.read(address)
            yield address, rule
            address = following if following > address else end

    def rows(self) -> NDArray[Any]:
        rows = np.empty(len(self._starts), ROW)
        rows["start"], rows["rule"] = self._starts, self._rules
        return without_repeats(rows)


def without_repeats(rows: NDArray[Any]) -> NDArray[Any]:
    """Keeps the last row at each address, unless it has the rule of the one before."""
    if len(rows):
        rows = rows[np.append(rows["start"][:-1] != rows["start"][1:], True)]
        rows = rows[np.append(True, rows["rule"][:-1] != rows["rule"][1:])]
    return rows
