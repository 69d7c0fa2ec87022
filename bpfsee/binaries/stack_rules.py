"""Unwind rules for all of a file's code: its own, and inferred ones where it has none."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.binaries.elf import MAX_CODE_ADDRESS, Elf
from bpfsee.binaries.unwind import ROW, unwind_rows, without_repeats
from bpfsee.binaries.worker import WorkerError, run_isolated

_MOST_INFERRED_BYTES = 4 << 20  # at about a second a megabyte, once
_LONGEST_PADDING = 15


def stack_rules(elf: Elf) -> NDArray[Any]:
    """Rows by address, each good until the next."""
    try:
        return np.frombuffer(elf.cached("rules", lambda: _build(elf)), ROW)
    except WorkerError:
        return unwind_rows(elf)


def _build(elf: Elf) -> bytes:
    rows = unwind_rows(elf)
    bare = _without_rules(elf, rows)
    is_go = elf.section(".gopclntab")  # its stacks move, and follow other conventions
    if is_go or not 0 < sum(end - start for start, end in bare) <= _MOST_INFERRED_BYTES:
        return rows.tobytes()
    from bpfsee.arch.x86_64.code.frames import infer_rules  # a warm run needs no disassembler

    inferred = run_isolated(lambda: np.array(infer_rules(elf, bare), ROW).tobytes(), elf)
    if not inferred:  # its sections are said to be where the file has nothing
        return rows.tobytes()
    rows = np.concatenate([rows, np.frombuffer(inferred, ROW)])
    order = np.lexsort([rows["rule"], rows["start"]])  # a rule beats none
    return without_repeats(rows[order]).tobytes()


def _without_rules(elf: Elf, rows: NDArray[Any]) -> list[tuple[int, int]]:
    is_bare = np.append(True, rows["rule"] == 0)
    edges = np.concatenate([[0], rows["start"].astype(np.int64), [MAX_CODE_ADDRESS - 1]])
    bare = []
    for start, size in elf.code_sections:
        if start + size < MAX_CODE_ADDRESS:
            inside = edges.clip(start, start + size)
            at = np.flatnonzero(is_bare & (np.diff(inside) > _LONGEST_PADDING))
            bare += list(zip(inside[at].tolist(), inside[at + 1].tolist(), strict=True))
    return bare
