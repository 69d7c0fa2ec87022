"""Reads a perf map, in which a runtime lists the code that it generates: `START SIZE NAME`."""

import bisect
import itertools
import re
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from bpfsee.results.common import Frame

MAX_SECONDS = 20  # for one reading

_CHUNK_BYTES = 1 << 20
_LONGEST_NAME = 1000
_LINE = re.compile(rb"^(?:0x)?([0-9a-fA-F]{1,16}) (?:0x)?([0-9a-fA-F]{1,16}) (.+)\n", re.MULTILINE)
_PYTHON = re.compile(r"py::(?P<function>[^:]*):(?P<file>.*)")
# The sign tells how far the function was optimised, and the numbers where it begins.
_NODE = re.compile(
    r"(?:JS|LazyCompile|Function|InterpretedFunction|Eval|Script):[~^+*]?'?"
    r"(?P<both>.*?):(?P<line>\d{1,9})(?::\d{1,9})?"
)
_BEFORE_NODES_FILE = re.compile(r" (?=/|\w{1,16}:|[^ ]*$)")  # Both names can have spaces.
_JAVA = re.compile(r"\S+ (?P<method>[^\s(.]+\.[^\s(]+\(.*\))")  # after its result's type


class Found(NamedTuple):
    frame: Frame
    was_replaced: bool  # other code stood at the address during the trace


def look_up(file: BinaryIO, addresses: Sequence[int], earlier_bytes: int) -> dict[int, Found]:
    """The latest entry for each of the sorted addresses that has one.

    The first `earlier_bytes` were written before the trace. The file is read as a stream, since a
    service's can grow to hundreds of megabytes. Raises TimeoutError if that takes too long.
    """
    found: dict[int, Found] = {}
    deadline = time.monotonic() + MAX_SECONDS
    for position, line in _lines(file, deadline):
        start = int(line[1], 16)
        first = bisect.bisect_left(addresses, start)
        stop = bisect.bisect_left(addresses, start + int(line[2], 16), first)
        if first == stop:
            continue
        frame = frame_named(line[3][:_LONGEST_NAME].decode(errors="replace"))
        for address in addresses[first:stop]:
            before = found.get(address) if position >= earlier_bytes else None
            was_replaced = bool(before and (before.was_replaced or before.frame != frame))
            found[address] = Found(frame, was_replaced)
    return found


def frame_named(name: str) -> Frame:
    """It has no line, since a map tells only where a function begins."""
    if match := _PYTHON.fullmatch(name):
        return Frame(match["function"], match["file"])
    if (match := _NODE.fullmatch(name)) and " " in match["both"]:
        function, file = _BEFORE_NODES_FILE.split(match["both"], 1)
        return Frame(function or f"(anonymous, line {match['line']})", file)
    return Frame(match["method"] if (match := _JAVA.fullmatch(name)) else name)


def _lines(file: BinaryIO, deadline: float) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Whole lines, and their positions. The last may be half written, and is then left out."""
    position = 0
    while chunk := file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES):
        for line in itertools.chain(_LINE.finditer(chunk), [None]):
            if time.monotonic() > deadline:
                raise TimeoutError
            if line:
                yield position + line.start(), line
        position += len(chunk)
