"""Takes what finished images have left out of the kernel's tables, and hands it to the analysis."""

import functools
import time
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from bpfsee.analysis.heap.capture import MOST_COPIED_BYTES, Capture
from bpfsee.analysis.leaks.analysis import LeakAnalysis
from bpfsee.analysis.leaks.records import Blocks, Region, Remains
from bpfsee.engines.probes.collector import Trace
from bpfsee.engines.probes.following.images import Image

_MOST_WAITING_BLOCKS = 50_000
_MOST_WAITING_IMAGES = 200

_Rows = tuple[NDArray[Any], NDArray[Any]]  # keys and values


@dataclass
class Case:
    image: Image
    blocks: int
    capture: Capture | None = None
    has_whole_history: bool = False
    is_reported: bool = True  # not so after an exec


class Cases:
    """Reading the table of blocks costs as much for one image as for many, so cases queue."""

    def __init__(self, trace: Trace, analysis: LeakAnalysis) -> None:
        assert trace.stacks
        self._trace, self._stacks, self._analysis = trace, trace.stacks, analysis
        self._waiting: list[Case] = []
        self._due = 0.0

    def add(self, case: Case) -> None:
        self._waiting.append(case)

    def is_crowded(self) -> bool:
        waiting = self._waiting
        copied = sum(case.capture.copied_bytes for case in waiting if case.capture)
        return (
            copied > MOST_COPIED_BYTES
            or sum(case.blocks for case in waiting) > _MOST_WAITING_BLOCKS
            or len(waiting) > _MOST_WAITING_IMAGES
        )

    def settle_if_due(self) -> None:
        if time.monotonic() > self._due or self.is_crowded():
            self.settle(make_room=True)
            self._analysis.pool_past_processes()

    def settle(self, make_room: bool) -> None:
        if not self._waiting:
            return
        began = time.monotonic()
        tables = [self._trace.program[name] for name in ("blocks", "regions")]
        contents = [table.items() for table in tables]
        while self._waiting:
            case = self._waiting.pop()
            own = [_rows_of(case.image, rows) for rows in contents]
            if case.is_reported:
                remains = _remains(case, *own)
                if case.capture and case.capture.needs_process:
                    remains.freed_since = functools.partial(self._freed_since_closing, case.image)
                self._analysis.add(remains, self._stacks)
            if make_room:
                for table, (keys, _) in zip(tables, own, strict=True):
                    table.delete_many(keys)
        self._due = time.monotonic() + max(10 * (time.monotonic() - began), 0.5)

    def _freed_since_closing(self, image: Image) -> NDArray[Any]:
        keys, values = _rows_of(image, self._trace.program["blocks"].items())
        freed: NDArray[Any] = keys["address"][values["was_in_use"] > 0]
        return freed


def _rows_of(image: Image, rows: _Rows) -> _Rows:
    is_own = rows[0]["image"] == image.number
    return rows if is_own.all() else (rows[0][is_own], rows[1][is_own])


def _remains(case: Case, blocks: _Rows, regions: _Rows) -> Remains:
    columns = (blocks[1][name] for name in ("size", "function", "stack", "was_in_use"))
    return Remains(
        case.image,
        Blocks(blocks[0]["address"], *columns),
        case.capture,
        case.has_whole_history,
        _regions(*regions),
    )


def _regions(keys: NDArray[Any], values: NDArray[Any]) -> list[Region]:
    order = values["at_ns"].argsort()
    columns = keys["start"], values["end"], values["stack"], values["is_in_request"] > 0
    return list(map(Region, *(column[order].tolist() for column in columns)))
