"""The whole of a file's .eh_frame, as a table that BPF can search.

A rule says how to find the frame's base (the CFA, just above the return address) and the
caller's rbp. Bits 0-2 hold a Kind, bits 3-8 a slot k (rbp is saved at CFA - 8k; 0 if unchanged)
and bits 9-31 the kind's n, divided by 8.
"""

import ctypes
import enum
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.binaries.eh_frame import Fde
from bpfsee.binaries.elf import MAX_CODE_ADDRESS, Elf
from bpfsee.binaries.elfutils import POINTER, elf_handle, function
from bpfsee.binaries.worker import WorkerError, run_isolated
from bpfsee.linux import libc

ROW = np.dtype([("start", "<u4"), ("rule", "<u4")])
SLOT_SHIFT = 3
OFFSET_SHIFT = 9
SIGNAL_RETURN = bytes.fromhex("48c7c00f000000 0f05")  # the code that a handler returns to


class Kind(enum.IntEnum):
    UNKNOWN = 0
    RSP = 1  # CFA = rsp + n
    RBP = 2  # CFA = rbp + n
    OUTERMOST = 3
    SIGNAL = 4
    PLT = 5  # CFA = rsp + n, and 8 more where rip % 16 >= 11
    RBX = 6  # CFA = rbx + n
    REALIGNED = 7  # CFA = *(rbp - n), and rbp is saved at *rbp


_RBP, _RETURN_ADDRESS = 6, 16
_KIND_OF_REGISTER = {3: Kind.RBX, _RBP: Kind.RBP, 7: Kind.RSP}
_OP_DEREF, _OP_PLUS_UCONST, _OP_BREG_RBP, _OP_BREGX, _OP_CFA = 0x06, 0x23, 0x76, 0x92, 0x9C
_PLT_OPERATORS = bytes.fromhex("77 80 3f 1a 3b 2a 33 24 22")
_AT_CFA = bytes([_OP_CFA, _OP_PLUS_UCONST])
_AT_RBP = bytes([_OP_CFA, _OP_BREG_RBP])

# One row of an FDE: the instructions that change rules, then the one that advances the address.
_ROW_INSTRUCTIONS = re.compile(
    rb"""( (?: [\x00\x0a\x0b\xc0-\xff]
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
        data = elf.cached("unwind", lambda: run_isolated(lambda: _build(elf), elf))
    except WorkerError:
        data = b""
    return np.frombuffer(data, ROW)


def _build(elf: Elf) -> bytes:
    with elf_handle(elf.fd) as handle:
        table = _Table(_RuleReader(handle))
        covered = 0
        for fde in elf.read_fdes():
            if fde.start >= covered and fde.end < MAX_CODE_ADDRESS:
                table.add(fde)
                covered = fde.end
    return table.rows().tobytes()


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
            return Kind.UNKNOWN, 0
        self._info(frame, *self._info_out)
        rule = Kind.SIGNAL if self._is_signal else self._pack()
        self._free(frame)
        return int(rule), self._end.value

    def _pack(self) -> int:
        if self._saved(_RETURN_ADDRESS) != (_AT_CFA, -8):
            is_undefined = self._operators and not self._count
            return Kind.OUTERMOST if is_undefined else Kind.UNKNOWN
        rbp, rbp_offset = self._saved(_RBP)
        cfa, operands = self._expression(self._cfa(self._frame, *self._expression_out))
        if cfa == bytes([_OP_BREG_RBP, _OP_DEREF]) and (rbp, rbp_offset) == (_AT_RBP, 0):
            return pack_rule(Kind.REALIGNED, -operands[1], 0)
        if rbp and (rbp != _AT_CFA or rbp_offset >= 0):
            return Kind.UNKNOWN
        if cfa == _PLT_OPERATORS:
            return pack_rule(Kind.PLT, operands[1], -rbp_offset)
        if cfa == bytes([_OP_BREGX]) and operands[1] in _KIND_OF_REGISTER:
            return pack_rule(_KIND_OF_REGISTER[operands[1]], operands[2], -rbp_offset)
        return Kind.UNKNOWN

    def _saved(self, register: int) -> tuple[bytes, int]:
        """The operators that locate a register, and the last one's operand."""
        failed = self._register(self._frame, register, self._scratch, *self._expression_out)
        operators, words = self._expression(failed)
        return operators, words[-3] if words else 0

    def _expression(self, failed: int) -> tuple[bytes, list[int]]:
        """Operators, and the Dwarf_Ops as words: operator, two operands and an offset each."""
        if failed:
            self._count.value = 1
            return b"?", []
        if not self._count:
            return b"", []
        raw = ctypes.string_at(self._operators, 32 * self._count.value)
        return raw[::32], memoryview(raw).cast("q").tolist()


def pack_rule(kind: Kind, offset: int, rbp_below_cfa: int) -> int:
    if offset % 8 or rbp_below_cfa % 8 or not 0 <= offset < 8 << 23 or rbp_below_cfa >= 8 << 6:
        return Kind.UNKNOWN
    return kind | rbp_below_cfa // 8 << SLOT_SHIFT | offset // 8 << OFFSET_SHIFT


def unpack_rule(rule: int) -> tuple[Kind, int, int]:
    """The arguments that `pack_rule` was given."""
    return Kind(rule & 7), 8 * (rule >> OFFSET_SHIFT), 8 * (rule >> SLOT_SHIFT & 63)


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
        if cie.code_alignment != 1 or skipped > 0x80:
            return address
        trie = self._tries.setdefault(cie.content, {})
        add_start, add_rule = self._starts.append, self._rules.append
        for changes, advance in _ROW_INSTRUCTIONS.findall(body, skipped):
            step = _SHORT_ADVANCES.get(advance)
            if step is None:
                step = int.from_bytes(advance[1:], "little") if advance else end - address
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
