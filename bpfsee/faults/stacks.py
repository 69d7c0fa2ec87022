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
        """It ends at `main`: libc's start-up says nothing, and its debug file is slow to read."""
        frames: list[Frame] = []
        for path, address in raw.frames:
            if elf := self._module(path):
                frames += self._symbolizer.frames(elf, address)
            else:
                frames.append(Frame(module=os.path.basename(path) or None, offset=address))
            if frames[-1].function == "main":
                break
        return tuple(frames)

    def close(self) -> None:
        self._symbolizer.close()

    def _module(self, path: str) -> Elf | None:
        if path not in self._modules:
            self._modules[path] = None
            with suppress(ElfError):
                self._modules[path] = open_elf(path)
        return self._modules[path]
