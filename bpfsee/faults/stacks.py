"""Names the frames that the shim recorded."""

from bpfsee.binaries.address_space import Place, UnreadFile
from bpfsee.binaries.modules import Modules
from bpfsee.binaries.namer import Namer
from bpfsee.faults.state import RawStack
from bpfsee.results.common import Stack
from bpfsee.results.gaps import Gaps


class StackNamer:
    def __init__(self) -> None:
        self._modules, self._namer = Modules(Gaps()), Namer()

    def stack(self, raw: RawStack) -> Stack:
        places: list[Place] = [
            (self._modules.of_path(path) or UnreadFile(path), return_address - 1)
            for path, return_address in raw.frames
        ]
        return self._namer.name(places, is_whole=True).frames

    def close(self) -> None:
        self._namer.close()
