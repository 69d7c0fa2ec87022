"""The one way from places in code to named stacks, for every engine and for faults."""

import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from bpfsee.binaries.address_space import Place, UnreadFile, is_signal_return
from bpfsee.binaries.modules import Module
from bpfsee.binaries.symbols import Symbolizer
from bpfsee.results.common import Frame, Result, Stack
from bpfsee.sources import is_shim

_SIGNAL = "<signal handler called>"
_LONGEST_ENTRY_CODE = 96
_MOST_START_UP_FRAMES = 6  # `main`, and those that call it

Key = TypeVar("Key", bound=Hashable)


class WalkedStack(NamedTuple):
    places: Sequence[Place]  # innermost first
    is_whole: bool  # the walk reached the thread's start


class NamedStack(NamedTuple):
    frames: Stack
    is_cut: bool  # its outer frames are missing


class Namer:
    """Adds inlined calls, marks signal handlers, hides bpfsee's libraries, and ends at `main`."""

    def __init__(self) -> None:
        self._symbolizer = Symbolizer()
        self.frames_at = functools.cache(self._frames_at)

    def name(self, places: Sequence[Place], is_whole: bool) -> NamedStack:
        return self._name(self._up_to_main(WalkedStack(places, is_whole)))

    def name_all(self, stacks: Mapping[Key, WalkedStack]) -> dict[Key, NamedStack]:
        """Much quicker than `name` on each."""
        # libc's debug file is slow to read, and needless if libc only calls `main`.
        self.prepare(place for place in _distinct_places(stacks) if not _is_in_libc(place))
        stacks = {key: self._up_to_main(stack) for key, stack in stacks.items()}
        self.prepare(_distinct_places(stacks))
        return {key: self._name(stack) for key, stack in stacks.items()}

    def prepare(self, places: Iterable[Place]) -> None:
        """Looks many places up at once, which makes `frames_at` quick for them."""
        by_module: dict[Module, list[int]] = {}
        for module, address in places:
            if isinstance(module, Module):
                by_module.setdefault(module, []).append(address + 1)
        for module, addresses in by_module.items():
            if not is_shim(module.elf.path):
                self._symbolizer.prepare(module.elf, addresses)

    def add_gaps_to(self, result: Result) -> None:
        """Call it after the last stack is named."""
        result.gaps += self._symbolizer.gaps()

    def close(self) -> None:
        """Saves the names for later runs, and lets go of the files."""
        self._symbolizer.close()
        self._symbolizer = Symbolizer()
        self.frames_at.cache_clear()

    def _name(self, stack: WalkedStack) -> NamedStack:
        frames = tuple(itertools.chain.from_iterable(map(self.frames_at, stack.places)))
        return NamedStack(frames, not stack.is_whole)

    def _up_to_main(self, stack: WalkedStack) -> WalkedStack:
        places = stack.places
        for depth in range(len(places), max(len(places) - _MOST_START_UP_FRAMES, 0), -1):
            place = places[depth - 1]
            frames = () if _is_in_libc(place) else self.frames_at(place)
            if frames and frames[-1].function == "main":
                return WalkedStack(places[:depth], True)
        return WalkedStack(places, stack.is_whole or bool(places and is_first_code(places[-1])))

    def _frames_at(self, place: Place) -> Stack:
        """Innermost first. All but the last are inlined."""
        module, after = place[0], place[1] + 1
        path = module.path if isinstance(module, UnreadFile) else module.elf.path
        if is_shim(path):
            return ()
        if isinstance(module, UnreadFile):
            return (Frame(module=os.path.basename(path), offset=after) if path else Frame(),)
        if is_signal_return(place):
            return (Frame(_SIGNAL, None, None, module.elf.name, after, module_path=path),)
        return self._symbolizer.frames(module.elf, after)


def is_first_code(place: Place) -> bool:
    """Whether a process begins here. The loader has no unwind rule to say so."""
    module, address = place
    return isinstance(module, Module) and 0 <= address - module.elf.entry < _LONGEST_ENTRY_CODE


def _is_in_libc(place: Place) -> bool:
    return isinstance(place[0], Module) and place[0].name.startswith("libc.so")


def _distinct_places(stacks: Mapping[Key, WalkedStack]) -> set[Place]:
    return set(itertools.chain.from_iterable(stack.places for stack in stacks.values()))
