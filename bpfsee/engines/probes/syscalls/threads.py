"""Threads' names for `--by thread`, and a limit on how many ended ones keep rows of their own."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.syscalls.records import NUMBERS
from bpfsee.engines.probes.kernel.maps import Map
from bpfsee.processes import procfs

_MOST_PAST_THREADS = NUMBERS["MOST_PAST_THREADS"]


class Threads:
    def __init__(self, ended: Map) -> None:
        self._ended = ended
        self._kept: dict[int, str] = {}
        self._recent: dict[int, str] = {}
        self.has_merged = False

    def refresh(self) -> None:
        tids, names = self._ended.items()
        comms = (name.tobytes().partition(b"\0")[0] for name in names)
        self._recent = dict(zip(tids.tolist(), map(os.fsdecode, comms), strict=True))

    def name(self, tid: int) -> str:
        if tid not in self._recent:
            self._recent[tid] = self._kept.get(tid) or procfs.comm(tid)
        return self._recent[tid]

    def gone(self) -> list[int]:
        """The threads that have ended since the last time."""
        self.refresh()
        tids = [tid for tid in self._recent if not os.path.exists(f"/proc/{tid}")]
        self._ended.delete_many(np.array(tids))
        return tids

    def merge_surplus(self, keys: NDArray[Any]) -> NDArray[Any]:
        """For the rows of ended threads. Those past the limit lose their thread's number."""
        tids = np.unique(keys["tid"]).tolist()
        for tid in filter(None, tids):
            if len(self._kept) < _MOST_PAST_THREADS:
                self._kept[tid] = self._recent.get(tid, "")
        surplus = np.isin(keys["tid"], [tid for tid in tids if tid and tid not in self._kept])
        self.has_merged |= bool(surplus.any())
        keys["tid"][surplus] = 0
        return keys
