"""Adds the accounts of all images up."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.leaks.allocators import uses_cpp_operators
from bpfsee.analysis.leaks.records import Counts, Frees, Holding, Origin, Volume
from bpfsee.engines.preload.images import Image
from bpfsee.engines.preload.leaks.account import HIDDEN_STACK, Account
from bpfsee.engines.preload.leaks.origins import Origins


class Figures:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._uses_cpp = functools.cache(uses_cpp_operators)
        self._volumes: dict[tuple[str, Origin], tuple[int, int, int]] = {}
        self._counts = Counts()
        self._bad_frees: list[Frees] = []
        self._cpp_frees: list[Frees] = []

    def add(self, image: Image, account: Account) -> None:
        rows = account.rows()
        is_free = rows["call"] > 0
        allocating = rows[~is_free]
        used = _origins_in(rows)
        sums = [
            _sums(used, part["origin"], part[field]).tolist()
            for part, field in ((allocating, "blocks"), (allocating, "bytes"), (rows, "temporary"))
        ]
        for origin, *more in zip(self._origins.listed(image, used), *sums, strict=True):
            blocks, size, temporary = self._volumes.get((image.exe, origin), (0, 0, 0))
            self._volumes[image.exe, origin] = blocks + more[0], size + more[1], temporary + more[2]
        self._counts.frees += int(rows["blocks"][is_free].sum())
        if account.peak_bytes > self._counts.peak_bytes:
            # Threads count apart, so the sum of their rows can differ a little from the account's.
            self._counts.peak = self._held(image, rows, "blocks_at_peak", "bytes_at_peak")
            self._counts.peak_bytes = sum(each.bytes for each in self._counts.peak)
        self._add_bad_frees(image, account.bad_frees())
        if any(map(self._uses_cpp, image.modules)):
            freeing = rows[is_free & (rows["call"] != HIDDEN_STACK)]
            calls, origins = (self._origins.listed(image, freeing[f]) for f in ("call", "origin"))
            columns = zip(freeing["blocks"].tolist(), calls, origins, strict=True)
            self._cpp_frees += [Frees(image, *each) for each in columns]

    def counts(self, unfinished: Iterable[tuple[Image, Account]]) -> Counts:
        """Returns the sums over the added accounts and the unfinished ones, which stay unadded."""
        figures = self
        for image, account in unfinished:
            figures = self._copy() if figures is self else figures
            figures.add(image, account)
        counts = figures._counts
        counts.volumes = [Volume(*key, *sums) for key, sums in figures._volumes.items()]
        counts.bad_frees, counts.frees_by_origin = figures._bad_frees, figures._cpp_frees
        return counts

    def holdings(self, image: Image, account: Account) -> list[Holding]:
        return self._held(image, account.rows(), "blocks", "bytes")

    def _copy(self) -> "Figures":
        twin = copy.copy(self)
        vars(twin).update(
            (name, copy.copy(getattr(self, name)))
            for name in ("_volumes", "_counts", "_bad_frees", "_cpp_frees")
        )
        return twin

    def _held(self, image: Image, rows: NDArray[Any], blocks: str, size: str) -> list[Holding]:
        used, signs = _origins_in(rows), np.where(rows["call"] > 0, -1, 1)
        counts, sizes = (
            _sums(used, rows["origin"], rows[field].astype(np.int64) * signs)
            for field in (blocks, size)
        )
        counts = counts.astype(np.int32)  # The counts at the peak wrap at 32 bits.
        is_held = (counts > 0) & (sizes >= 0)
        origins = self._origins.listed(image, used[is_held])
        merged: dict[Origin, tuple[int, int]] = {}
        for origin, *more in zip(
            origins, counts[is_held].tolist(), sizes[is_held].tolist(), strict=True
        ):
            before = merged.get(origin, (0, 0))
            merged[origin] = before[0] + more[0], before[1] + more[1]
        return [Holding(image, origin, *amount) for origin, amount in merged.items()]

    def _add_bad_frees(self, image: Image, rows: NDArray[Any]) -> None:
        for count, *numbers in rows[rows["count"] > 0].tolist():
            known = self._origins.listed(image, [number for number in numbers if number] or [0])
            self._bad_frees.append(Frees(image, count, *known))


def _origins_in(rows: NDArray[Any]) -> NDArray[Any]:
    """Returns the distinct origins in order, without np.unique, whose imports are slow."""
    return np.flatnonzero(np.bincount(rows["origin"] & HIDDEN_STACK))


def _sums(keys: NDArray[Any], key_of_each: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    sums = np.zeros(len(keys), np.int64)
    np.add.at(sums, keys.searchsorted(key_of_each & HIDDEN_STACK), values.astype(np.int64))
    return sums
