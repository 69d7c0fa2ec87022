"""Names the frames that the shim recorded."""

import os
from contextlib import suppress

from bpfsee.binaries.elf import Elf, ElfError, open_elf
from bpfsee.binaries.symbols import Symbolizer
from bpfsee.faults.state import RawStack
from bpfsee.results.common import Frame, Stack


class StackNamer:
    def __init__(self) -> None:
        self._symbolizer = Symbolizer()
        self._modules: dict[str, Elf | None] = {}

    def stack(self, raw: RawStack) -> Stack:
        """Without libc's start-up, which says nothing, and whose debug file is slow to read."""
        frames: list[Frame] = []
        for path, address in _without_start_up(raw.frames):
            if elf := self._module(path):
                frames += self._symbolizer.frames(elf, address)
            else:
                frames.append(Frame(module=os.path.basename(path) or None, offset=address))
        return tuple(frames)

    def close(self) -> None:
        self._symbolizer.close()

    def _module(self, path: str) -> Elf | None:
        if path not in self._modules:
            self._modules[path] = None
            with suppress(ElfError):
                self._modules[path] = open_elf(path)
        return self._modules[path]


def _without_start_up(frames: tuple[tuple[str, int], ...]) -> tuple[tuple[str, int], ...]:
    """A whole stack ends in libc's frames, and on the main thread in `_start` after them."""
    in_libc = [os.path.basename(path).startswith("libc.so") for path, _ in frames]
    end = len(frames) - (in_libc[-2:] == [True, False])
    while end and in_libc[end - 1]:
        end -= 1
    return frames[:end] or frames
