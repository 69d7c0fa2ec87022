"""Reads the stacks that shim/record/stacks.c has recorded."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.binaries.address_space import AddressSpace
from bpfsee.binaries.namer import Namer, WalkedStack
from bpfsee.engines.preload.arena import LAYOUTS, NUMBERS, UNIT, Arena
from bpfsee.engines.preload.files import Files, Load
from bpfsee.engines.preload.images import Image
from bpfsee.sources import is_shim

_STACK, _CHECK = (np.dtype(LAYOUTS.structs[tag]) for tag in ("stack", "check"))
_PER_LIST = NUMBERS["STACKS_PER_LIST"]
_ADDRESS_BITS = 48


class ImageStacks:
    """Arrays by a stack's number in its image. The number 0 stands for one that wasn't recorded."""

    def __init__(self) -> None:
        self.keys: NDArray[np.int64] = np.zeros(1, np.int64)
        self.labels: NDArray[np.int64] = np.zeros(1, np.int64)
        self.epochs: NDArray[np.int64] = np.zeros(1, np.int64)


class Stacks:
    """Gives each stack a key that is the same in every process that has it. 0 is the empty one."""

    def __init__(self, arena: Arena, files: Files) -> None:
        self._arena, self._files = arena, files
        self._words = arena.view(np.int64)
        self._of_image: dict[Image, ImageStacks] = {}
        self._keys: dict[bytes, int] = {}
        self._recorded = [(AddressSpace(()), np.zeros(0, np.int64), False)]
        self._walked: dict[int, WalkedStack] = {}
        self.namer = Namer()

    def of(self, image: Image) -> ImageStacks:
        """Those that it has so far. Read the numbers to look up before calling this."""
        known = self._of_image.setdefault(image, ImageStacks())
        references = self._new_references(image, len(known.keys))
        if len(references):
            self._files.update(image)
            heads = self._gather(references, _STACK)
            keys = self._keys_of(image, references, heads)
            known.keys = np.append(known.keys, keys)
            known.labels = np.append(known.labels, heads["label"].astype(np.int64))
            known.epochs = np.append(known.epochs, heads["epoch"])
        return known

    def walked(self, keys: Iterable[int]) -> dict[int, WalkedStack]:
        keys = list(keys)
        for key in set(keys) - self._walked.keys():
            space, addresses, is_whole = self._recorded[key]
            self._walked[key] = WalkedStack(space.places(addresses.tolist()), is_whole)
        return {key: self._walked[key] for key in keys}

    def forget(self, image: Image) -> None:
        self._of_image.pop(image, None)

    def _new_references(self, image: Image, first: int) -> NDArray[Any]:
        """A thread may have taken a number and not yet filled in its place, which then holds 0."""
        lists = np.array(image.record.stack_lists, np.int64)
        numbers = np.arange(first, min(image.record.stack_count + 1, len(lists) * _PER_LIST))
        chunks = lists[numbers // _PER_LIST]
        places = chunks * (UNIT // 4) + numbers % _PER_LIST
        references = self._arena.view(np.uint32).take(places, mode="clip") * (chunks > 0)
        if image.is_alive and image.record.hold == NUMBERS["HOLD_NONE"] and not references.all():
            references = references[: references.argmin()]
        return np.asarray(references, np.int64)

    def _gather(self, references: NDArray[Any], layout: np.dtype[Any]) -> NDArray[Any]:
        places = references[:, None] + np.arange(layout.itemsize // UNIT)
        words = self._words.take(places, mode="clip") * (references > 0)[:, None]
        return np.asarray(words.view(layout)[:, 0])

    def _keys_of(self, image: Image, references: NDArray[Any], heads: NDArray[Any]) -> list[int]:
        counts = heads["check_count"].astype(np.int64)
        owners = np.repeat(np.arange(len(heads)), counts)
        ranks = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        offsets = (_STACK.itemsize + ranks * _CHECK.itemsize) // UNIT
        checks = self._gather(references[owners] + offsets, _CHECK)
        is_frame = checks["is_relative"] == 0
        addresses, owners = checks["value"][is_frame].astype(np.int64), owners[is_frame]

        for load in self._files.loads_of(image):  # The fault library may have passed a call on.
            if load.module and is_shim(load.module.elf.path):
                is_kept = (addresses < load.record.start) | (addresses >= load.record.end)
                addresses, owners = addresses[is_kept], owners[is_kept]

        spaces, places = {}, addresses.copy()
        for epoch in set(heads["epoch"].tolist()):
            loads = loads_in_epoch(self._files.loads_of(image), epoch)
            spaces[epoch] = AddressSpace(
                (c for load in loads for c in load.code), image.pid or None
            )
            is_of_epoch = heads["epoch"][owners] == epoch
            places[is_of_epoch] = _places(loads, addresses[is_of_epoch])

        in_no_file = places < 1 << _ADDRESS_BITS  # Each process names such code by itself.
        places[in_no_file] += -(image.pid % (1 << 15) + 1) << _ADDRESS_BITS
        keys, text = [], places.tobytes()
        ends = np.cumsum(np.bincount(owners, minlength=len(heads))).tolist()
        columns = ([0, *ends], ends, heads["epoch"].tolist(), heads["is_whole"].tolist())
        for start, end, epoch, is_whole in zip(*columns, strict=False):
            key = self._keys.setdefault(text[8 * start : 8 * end], len(self._recorded))
            if key == len(self._recorded):
                self._recorded.append((spaces[epoch], addresses[start:end], bool(is_whole)))
            keys.append(key)
        return keys


def loads_in_epoch(loads: list[Load], epoch: int) -> list[Load]:
    """Where files have had the same addresses, leaves the one that had them then."""
    kept: list[Load] = []
    for load in (each for each in loads if each.record.epoch <= epoch):
        if load.record.epoch:
            start, end = load.record.start, load.record.end
            kept = [each for each in kept if each.record.end <= start or end <= each.record.start]
        kept.append(load)
    return kept


def _places(loads: list[Load], addresses: NDArray[Any]) -> NDArray[Any]:
    """Turns addresses into numbers that don't depend on where the files were loaded."""
    rows = [(0, 0, 0)] + [
        (
            load.record.start,
            load.record.end,
            (load.module.number << _ADDRESS_BITS) - load.record.bias,
        )
        for load in loads
        if load.module
    ]
    starts, ends, shifts = np.array(sorted(rows), np.int64).T
    index = starts.searchsorted(addresses, "right") - 1
    return np.asarray(addresses + shifts[index] * (addresses < ends[index]))
