"""Reads the stacks that shim/record/stacks.c has recorded."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.binaries.address_space import AddressSpace, Place
from bpfsee.binaries.namer import Namer, WalkedStack
from bpfsee.engines.preload.arena import LAYOUTS, NUMBERS, UNIT, Arena
from bpfsee.engines.preload.files import Files, Load
from bpfsee.engines.preload.images import Image
from bpfsee.sources import is_shim

_STACK, _CHECK = (np.dtype(LAYOUTS.structs[tag]) for tag in ("stack", "check"))
_PER_LIST = NUMBERS["STACKS_PER_LIST"]


class _Locator(dict[int, Place]):
    """Gives the place of a return address."""

    def __init__(self, loads: list[Load], pid: int) -> None:
        self.space = AddressSpace((code for load in loads for code in load.code), pid or None)
        modules = (load.module for load in loads if load.module)
        # The fault library may have passed a call on.
        self.hidden = {module for module in modules if is_shim(module.elf.path)}

    def __missing__(self, address: int) -> Place:
        self[address] = place = self.space.locate(address - 1)
        return place


class _Recorded(NamedTuple):
    locator: _Locator
    checks: bytes
    is_whole: bool
    has_only_calls: bool  # It doesn't pass through a signal's frame.

    def walked(self) -> WalkedStack:
        words = memoryview(self.checks).cast("q")
        addresses = words[1::2].tolist()
        if min(words[::2], default=0) < 0:  # A relative check's first word is negative.
            addresses = [
                each for each, head in zip(addresses, words[::2], strict=True) if head >= 0
            ]
        if self.has_only_calls:
            places = list(map(self.locator.__getitem__, addresses))
        else:
            places = self.locator.space.places(addresses)
        if not self.locator.hidden.isdisjoint(map(operator.itemgetter(0), places)):
            places = [place for place in places if place[0] not in self.locator.hidden]
        return WalkedStack(places, bool(self.is_whole))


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
        self._of_image: dict[Image, ImageStacks] = {}
        self._keys = {0: 0}  # by the stacks' identities
        self._recorded = [_Recorded(_Locator([], 0), b"", False, True)]
        self._walked: dict[int, WalkedStack] = {}
        self.namer = Namer()

    def of(self, image: Image) -> ImageStacks:
        """Returns the stacks that an image has recorded so far.

        Read any stack numbers from the arena first, or they may be newer than these stacks.
        """
        known = self._of_image.setdefault(image, ImageStacks())
        references = self._new_references(image, len(known.keys))
        if len(references):
            self._files.update(image)
            heads = self._heads(references)
            keys = self._keys_of(image, references, heads)
            known.keys = np.append(known.keys, keys)
            known.labels = np.append(known.labels, heads["label"].astype(np.int64))
            known.epochs = np.append(known.epochs, heads["epoch"])
        return known

    def walked(self, keys: Iterable[int]) -> dict[int, WalkedStack]:
        keys = list(keys)
        for key in set(keys) - self._walked.keys():
            self._walked[key] = self._recorded[key].walked()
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

    def _heads(self, references: NDArray[Any]) -> NDArray[Any]:
        places = references[:, None] + np.arange(_STACK.itemsize // UNIT)
        words = self._arena.view(np.int64).take(places, mode="clip") * (references > 0)[:, None]
        return np.asarray(words.view(_STACK)[:, 0])

    def _keys_of(self, image: Image, references: NDArray[Any], heads: NDArray[Any]) -> list[int]:
        """Copies each new stack, as the image's memory will be freed, but doesn't decode it."""
        identities = heads["identity"].tolist()
        firsts = {each: at for at, each in enumerate(identities) if each not in self._keys}
        new = list(firsts.values())
        starts = references[new] * UNIT + _STACK.itemsize
        ends = starts + heads["check_count"][new].astype(np.int64) * _CHECK.itemsize
        fields = heads[["epoch", "is_whole", "is_replayable"]][new].tolist()
        locators: dict[int, _Locator] = {}
        for identity, start, end, (epoch, *flags) in zip(
            firsts, starts.tolist(), ends.tolist(), fields, strict=True
        ):
            if epoch not in locators:
                locators[epoch] = _Locator(
                    loads_in_epoch(self._files.loads_of(image), epoch), image.pid
                )
            self._keys[identity] = len(self._recorded)
            self._recorded.append(_Recorded(locators[epoch], self._arena.memory[start:end], *flags))
        return [self._keys[each] for each in identities]


def loads_in_epoch(loads: list[Load], epoch: int) -> list[Load]:
    """Where files have had the same addresses, leaves the one that had them then."""
    kept: list[Load] = []
    for load in (each for each in loads if each.record.epoch <= epoch):
        if load.record.epoch:
            start, end = load.record.start, load.record.end
            kept = [each for each in kept if each.record.end <= start or end <= each.record.start]
        kept.append(load)
    return kept
