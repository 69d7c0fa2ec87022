"""The faults that are worth a run at each site."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bpfsee.faults import catalog
from bpfsee.faults.layout import Trait
from bpfsee.faults.plan import FaultPlan, Rule
from bpfsee.faults.state import Site

OPENERS = ("open", "fopen")
_DEFAULT_ERRNOS = {function.name: function.errno for function in catalog.FUNCTIONS}


@dataclass(frozen=True)
class Trial:
    """One run's faults: one at a site, a mix of cuts, or, with no rules, a full stdout."""

    rules: tuple[Rule, ...] = ()
    site: Site | None = None

    @property
    def is_short(self) -> bool:
        return bool(self.rules) and self.rules[0].errno is None

    @property
    def opens_for_reading(self) -> bool:
        site = self.site
        return (
            site is not None and site.function in OPENERS and Trait.FOR_WRITING not in site.traits
        )

    def plan(self, stdin: str | None = None, setup: str | None = None) -> FaultPlan:
        full = not self.rules
        return FaultPlan(
            seed=0, rules=self.rules, stdout_full=full, replay=True, stdin=stdin, setup=setup
        )


def fitting_errnos(site: Site) -> tuple[str, ...]:
    """Only failures that can happen there, the likeliest first."""
    name, traits = site.function, site.traits
    default = (_DEFAULT_ERRNOS[name] or "",)
    if traits & (Trait.CANNOT_FAIL | Trait.ON_STDERR):
        return ()
    if name in OPENERS:
        return ("EACCES", "ENOSPC") if Trait.FOR_WRITING in traits else ("ENOENT", "EMFILE")
    if name in catalog.TRANSFERS:
        if Trait.ON_FILE in traits:
            return ("EIO",) if name in catalog.READS else ("ENOSPC",)
        # A transfer that must stay whole is often one that never blocks, such as a wake-up.
        interrupted = ("EINTR",) if Trait.CAN_SHORTEN in traits else ()
        return ("ECONNRESET", *interrupted) if Trait.ON_SOCKET in traits else interrupted
    if name in ("close", "fsync", "fread", "fwrite", "fflush", "fclose"):
        return default if Trait.ON_FILE in traits else ()
    return (*default, "ECONNABORTED") if name == "accept" else default


def can_shorten(site: Site) -> bool:
    return Trait.CAN_SHORTEN in site.traits and Trait.ON_STDERR not in site.traits


def trials_at(site: Site, only: str | None) -> Iterator[Trial]:
    # The middle one too: a loop's last read only meets the end of the file.
    turns = sorted({1, (site.hits + 1) // 2, site.hits})
    faults: list[tuple[str | None, int]] = []
    if only != "fail" and can_shorten(site):
        faults += [(None, turn) for turn in turns]
    if only != "short" and (errnos := fitting_errnos(site)):
        faults += [(errnos[0], turn) for turn in turns] + [(errno, 1) for errno in errnos[1:]]
    for errno, turn in faults:
        yield Trial((Rule(site.function, errno, first=turn, last=turn, site=site.id),), site)


def in_order(sites: Sequence[Site]) -> list[Site]:
    """Opens come first, since they tell which files are optional. Allocations, the most numerous
    and the least telling, come last."""
    return sorted(
        sites, key=lambda site: (site.function not in OPENERS, site.function in catalog.ALLOCATORS)
    )
