"""The running totals that the kernel keeps for each image."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from bpfsee.analysis.leaks.records import Counts, Holding, Origin, Volume
from bpfsee.analysis.owners import Owner, Owners, Process
from bpfsee.engines.probes.collector import Trace
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.tally import Tally

_SUMMED = ("frees", "rowless_allocations", "rowless_bytes")


class _ByExecutable(Owners):
    def of(self, process: Process) -> Owner:
        return Owner(None, process.exe)


class Accounts:
    def __init__(self, trace: Trace) -> None:
        self._images = trace.images
        self._accounts, self._origins = trace.program["accounts"], trace.program["origins"]
        self._volumes = Tally(self._origins, trace.images, _ByExecutable(False, False))
        self._past = dict.fromkeys(_SUMMED, 0)
        self._past_peak_bytes = 0

    def live_blocks(self, image: Image) -> int:
        return int(self._of(image)["live_blocks"])

    def is_reallocating(self, image: Image) -> bool:
        """Then a block's content is in memory that is in no table."""
        return bool(self._of(image)["reallocating"])

    def close(self, image: Image) -> None:
        """Its blocks stay as they are from now on."""
        account = self._of(image)
        account["is_closed"] = True
        with contextlib.suppress(OSError):  # if the table is full, the kernel counts what it drops
            self._accounts.put(image.number, account)

    def end(self, image: Image) -> None:
        if self._images.is_reported(image):
            account = self._of(image)
            self._past = {name: past + int(account[name]) for name, past in self._past.items()}
            self._past_peak_bytes = max(self._past_peak_bytes, int(account["peak_bytes"]))
        self._accounts.delete(image.number)

    def retire(self, images: list[Image]) -> None:
        self._volumes.retire(images)

    def counts(self) -> Counts:
        volumes = [
            Volume(owner.comm or "", Origin(*key), counters["allocations"], counters["bytes"])
            for owner, key, counters in self._volumes.rows()
        ]
        frees, allocations, size = (self._past[name] + sum(self._running(name)) for name in _SUMMED)
        peak_bytes = max([self._past_peak_bytes, *self._running("peak_bytes")])
        return Counts(volumes, frees, allocations, size, peak_bytes)

    def live_bytes(self) -> int:
        return sum(self._running("live_bytes"))

    def holdings(self) -> Iterator[Holding]:
        """Live blocks and bytes in running processes. It needs the macro LIVE_COUNTS."""
        keys, origins = self._origins.items()
        blocks = (origins["allocations"] - origins["freed_blocks"]).view("i8")
        sizes = (origins["bytes"] - origins["freed_bytes"]).view("i8")
        is_held = (blocks > 0) & np.isin(keys["image"], self._reported())
        columns = (column[is_held].tolist() for column in (keys, blocks, sizes))
        images = {image.number: image for image in self._images}
        for (number, *origin), count, size in zip(*columns, strict=True):
            yield Holding(images[number], Origin(*origin), count, size)

    def _of(self, image: Image) -> Any:
        account = self._accounts.get(image.number)
        return np.zeros((), self._accounts.value)[()] if account is None else account

    def _reported(self) -> list[int]:
        return [image.number for image in self._images if self._images.is_reported(image)]

    def _running(self, field: str) -> Iterator[int]:
        accounts = map(self._accounts.get, self._reported())
        return (int(account[field]) for account in accounts if account is not None)
