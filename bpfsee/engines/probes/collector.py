"""What a collector is to a session, and what the session gives it."""

import abc
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from numpy.typing import NDArray

from bpfsee.binaries.modules import Module
from bpfsee.engines.probes.following.images import Image, Images, News
from bpfsee.engines.probes.following.linker import Linker, Probe
from bpfsee.engines.probes.kernel.costs import Costs
from bpfsee.engines.probes.kernel.program import Program
from bpfsee.engines.probes.kernel.shared import Hook, Loss
from bpfsee.engines.probes.stacks import Stacks
from bpfsee.processes.follower.messages import Stop
from bpfsee.processes.target import Target
from bpfsee.results.common import Result
from bpfsee.results.gaps import Gaps

R = TypeVar("R", bound=Result)


class Insight(enum.IntEnum):
    """How much a collector must know of a process's code. Each level costs more."""

    NONE = 0  # its program includes scope.h, and no uprobe is used
    MODULES = 1  # it includes hooks.h, and new files are examined as they come
    ADDRESSES = 2  # it includes stacks.h too, and names single addresses
    STACKS = 3  # it walks stacks


@dataclass
class Trace:
    """The state of one running trace."""

    target: Target
    program: Program
    images: Images
    linker: Linker
    gaps: Gaps
    stacks: Stacks | None
    costs: Costs | None  # measured only for collectors that have probes
    began_ns: int = 0
    delay_ns: int = 0  # what following has cost the target, apart from hits and holds
    busy_ns: int = 0  # the target's CPU time so far, if there is a budget
    is_running: bool = True

    def mark_late(self, image: Image) -> None:
        """It has run for a while without some of its probes, so its figures are lower bounds."""
        if self.costs and not image.is_late:
            image.is_late = True
            if self.images.is_reported(image):
                self.gaps.add(
                    "processes ran for a while before their probes were in place",
                    "Their figures are lower bounds. `-- COMMAND` sees a process tree whole.",
                    name=image.comm,
                    count=int(not image.is_named_late),
                )
                image.is_named_late = True

    @property
    def drops_events(self) -> bool:
        """Whether the kernel side has lost any that no one row can be blamed for."""
        losses = self.program["control"].share()["losses"][0]
        return any(losses[loss] for loss in Loss if loss not in (Loss.STACK, Loss.STACK_DEPTH))


class Collector(abc.ABC, Generic[R]):
    source: ClassVar[str]  # in bpf/
    has_probes: ClassVar[bool] = False  # its program includes sites.h and defines on_site
    libraries: ClassVar[tuple[str, ...]] = ()  # the system's, in which it may put probes

    insight = Insight.NONE
    hooks: tuple[Hook, ...] = (Hook.LOADER,)  # with none, it sends Event.UNKNOWN_CODE instead
    needs_exits = False  # whether `exiting` is to be called
    max_overhead = 0.0  # percent; 0 for no bound
    trace: Trace

    @abc.abstractmethod
    def defines(self) -> dict[str, int]:
        """Macros for its program."""

    def start(self, trace: Trace) -> None:
        """Before any process is taken in."""
        self.trace = trace

    def notice(self, image: Image) -> None:
        """An image's files have changed. Their probes are asked for next."""

    def looked_up(self, name: str) -> Iterable[str]:
        """At Hook.SYMBOL. Probes are asked for next. Gives other names that then need no hold."""
        return ()

    def probes(self, module: Module) -> Sequence[Probe]:
        """Giving the same object again says that nothing has changed."""
        return ()

    def began(self, image: Image) -> None:
        """It has been taken in, and may already have ended."""

    def lost_track(self, image: Image) -> None:
        """Its probes stopped working for a moment, and are about to be linked again."""

    def exiting(self, image: Image, stop: Stop) -> None:
        """Only the stopped thread is left of it, and keeps its memory until this returns."""

    def ended(self, image: Image, news: News | None) -> None:
        """By exit or exec; without news if that was lost."""

    def retire(self, images: list[Image]) -> None:
        """These ended images are about to be forgotten: take their rows out of the kernel."""

    def tick(self) -> None:
        """About twenty times a second."""

    def overhead_ns(self) -> int:
        """What it has cost the target so far, apart from its uprobes."""
        return 0

    def relieve(self, spent_ns: NDArray[Any], allowed_ns: int) -> bool:
        """Its sites have lately cost more than the bound allows. False ends the trace."""
        return False

    def progress(self) -> str:
        return ""

    def finish(self) -> None:
        """The trace is ending, and its probes still work."""

    @abc.abstractmethod
    def result(self) -> R:
        """Everything so far."""

    def close(self) -> None:
        """Also after a failure."""
