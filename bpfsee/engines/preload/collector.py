"""What a session asks of the part that knows one kind of trace."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic

from bpfsee.analysis.options import R
from bpfsee.engines.preload.arena import Arena
from bpfsee.engines.preload.images import Image, Images
from bpfsee.native.build import Artifact
from bpfsee.processes.target import Target
from bpfsee.results.gaps import Gaps

if TYPE_CHECKING:
    from bpfsee.engines.preload.files import Files
    from bpfsee.engines.preload.stacks import Stacks


@dataclass
class Trace:
    """The state of one running trace.

    `files` and `stacks` need numpy, so they are made once the command is running.
    """

    target: Target
    arena: Arena
    images: Images
    gaps: Gaps = field(default_factory=Gaps)
    began_ns: int = 0

    @functools.cached_property
    def files(self) -> "Files":
        from bpfsee.engines.preload.files import Files

        return Files(self.arena, self.gaps)

    @functools.cached_property
    def stacks(self) -> "Stacks":
        from bpfsee.engines.preload.stacks import Stacks

        return Stacks(self.arena, self.files)


class Collector(Generic[R]):
    """Its methods are called in the order below. Only `result` and `library` must be given."""

    library: Artifact
    reads_code = True  # Without it, no file is opened, and numpy isn't imported.
    max_overhead: float = 0  # in percent; past it, the trace ends early
    trace: Trace

    def prepare(self, arena: Arena) -> None:
        """Writes the recorder's settings. The command waits for this, so import little."""

    def start(self, trace: Trace) -> None:
        """Is called just after the command has started."""
        self.trace = trace

    def began(self, image: Image) -> None:
        """Is called for each new image, which may have ended already."""

    def notice(self, image: Image) -> None:
        """Is called after `began`, and whenever the image's `code` has changed."""

    def waiting(self, image: Image) -> None:
        """Is called at a process's exit. The process waits until this returns."""

    def ended(self, image: Image) -> None:
        """Is called after an image's exit or exec. Its chunks and stacks are freed soon after."""

    def tick(self) -> None:
        """Is called about twenty times a second."""

    def progress(self) -> str:
        return ""

    def overhead_ns(self) -> int:
        return 0

    def finish(self) -> None:
        """Is called as the trace ends. Images that are still alive get no `ended`."""

    def result(self) -> R:
        """Returns the result so far. The session adds the gaps of `trace` and of its stacks."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees what it holds. It is called after a failure too."""
