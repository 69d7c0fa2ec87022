"""Keeps the right uprobes linked: once for a file that only the target maps, else by process."""

import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.binaries.x86.site import Site
from bpfsee.kernel.program import Program
from bpfsee.kernel.uprobes import Link, Uprobes
from bpfsee.targets import procfs
from bpfsee.tracing.gaps import Gaps
from bpfsee.tracing.hooks import HookSite
from bpfsee.tracing.images import Image
from bpfsee.tracing.modules import Module


class Probe(NamedTuple):
    site: Site
    cost_ns: int
    role: tuple[int, ...]  # the collector's `struct site_role`


@dataclass
class _Attachment:
    """What is linked on one file, for one process or for all."""

    module: Module
    image: Image | None
    tid: int = 0
    hooks: set[HookSite] = field(default_factory=set)
    probes: set[Probe] = field(default_factory=set)
    last_wanted: Sequence[Probe] = ()
    hook_links: list[Link] = field(default_factory=list)
    probe_links: list[Link] = field(default_factory=list)


class Linker:
    def __init__(self, program: Program, uprobes: Uprobes, gaps: Gaps, share_all: bool) -> None:
        self._program, self._uprobes, self._gaps = program, uprobes, gaps
        self._share_all = share_all
        self._attachments: dict[int, dict[Module, _Attachment]] = {}  # by owner; 0 for shared
        self._indexes: dict[tuple[Module, Probe], int] = {}
        self._costs: list[int] = []
        self._sites: NDArray[Any] | None = None
        self._generation = 0
        self._shared_mappings: list[mmap.mmap] = []

    def is_shared(self, module: Module) -> bool:
        return self._share_all or module.is_private_copy

    def has_own_links(self, image: Image) -> bool:
        return image.owner in self._attachments

    def hooks_on(self, module: Module, image: Image) -> set[HookSite]:
        owner = 0 if self.is_shared(module) else image.owner
        attachment = self._attachments.get(owner, {}).get(module)
        return attachment.hooks if attachment else set()

    @property
    def owners(self) -> int:
        return len(self._attachments.keys() - {0})

    def hook(self, module: Module, image: Image, hooks: Iterable[HookSite]) -> bool:
        """True if any is new."""
        attachment = self._attachment(module, image) if hooks else None
        fresh = set(hooks) - attachment.hooks if attachment else ()
        if attachment and fresh:
            attachment.hooks |= fresh
            attachment.hook_links += self._link(attachment, "on_hook", fresh, sleepable=True)
        return bool(fresh)

    def probe(self, module: Module, image: Image, probes: Sequence[Probe]) -> bool:
        """True if any is new."""
        if not probes or (attachment := self._attachment(module, image)).last_wanted is probes:
            return False
        return self._add_probes(attachment, probes)

    def swap_probes(self, wanted: Callable[[Module], Sequence[Probe]]) -> None:
        """Replaces all probes at one stroke, so that no call is counted twice or not at all."""
        attachments = [each for owned in self._attachments.values() for each in owned.values()]
        old = [link for attachment in attachments for link in attachment.probe_links]
        self._generation += 1
        for attachment in attachments:
            attachment.probes, attachment.probe_links = set(), []
            self._add_probes(attachment, wanted(attachment.module))
        self._program["control"].share()["generation"] = self._generation
        self._uprobes.unlink(old)

    def is_bound_to(self, image: Image, tid: int) -> bool:
        return any(each.tid == tid for each in self._attachments.get(image.owner, {}).values())

    def drop(self, owner: int) -> None:
        attachments = self._attachments.pop(owner, {}).values()
        links = [link for each in attachments for link in (*each.hook_links, *each.probe_links)]
        self._uprobes.unlink(links)

    def close(self) -> None:
        for owner in list(self._attachments):
            self.drop(owner)
        while self._shared_mappings:
            self._shared_mappings.pop().close()

    def spent_ns(self) -> NDArray[np.int64]:
        """What each site's hits have cost so far."""
        hits: Any = [] if self._sites is None else self._sites["hits"][: len(self._costs)]
        return np.array(hits, np.int64) * np.array(self._costs, np.int64)

    def index_of(self, module: Module, probe: Probe) -> int | None:
        return self._indexes.get((module, probe))

    def _attachment(self, module: Module, image: Image) -> _Attachment:
        is_shared = self.is_shared(module)
        owned = self._attachments.setdefault(0 if is_shared else image.owner, {})
        if module not in owned:
            tid = 0 if is_shared else procfs.live_thread(image.pid) or image.pid
            owned[module] = _Attachment(module, None if is_shared else image, tid)
            if module.is_private_copy:
                # The kernel checks an instruction only once its file is mapped somewhere.
                mapping = mmap.mmap(module.elf.fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
                self._shared_mappings.append(mapping)
        return owned[module]

    def _add_probes(self, attachment: _Attachment, probes: Sequence[Probe]) -> bool:
        attachment.last_wanted = probes
        fresh = [probe for probe in dict.fromkeys(probes) if probe not in attachment.probes]
        attachment.probes.update(fresh)
        stamp = (attachment.image.owner if attachment.image else 0) << 32 | self._generation << 16
        for on_return in (False, True):
            cookies = [
                (probe.site.address, stamp | index)
                for probe in fresh
                if probe.site.on_return == on_return
                and (index := self._register(attachment.module, probe)) is not None
            ]
            attachment.probe_links += self._link(
                attachment, "on_site", cookies, on_return=on_return
            )
        return bool(fresh)

    def _register(self, module: Module, probe: Probe) -> int | None:
        if self._sites is None:
            self._sites = self._program["sites"].share()
        if (module, probe) not in self._indexes:
            if len(self._costs) == len(self._sites):
                cause = f"probes were left out, as there are over {len(self._sites):,}"
                self._gaps.add(cause, "Choose fewer functions.", name=module.name)
                return None
            self._sites[len(self._costs)] = (
                0,
                probe.site.return_slot,
                probe.site.condition,
                probe.role,
            )
            self._indexes[module, probe] = len(self._costs)
            self._costs.append(probe.cost_ns)
        return self._indexes[module, probe]

    def _link(
        self, attachment: _Attachment, function: str, cookies: Iterable[HookSite], **kind: bool
    ) -> list[Link]:
        elf, image = attachment.module.elf, attachment.image
        offsets = ((elf.file_offset(address), cookie % 2**64) for address, cookie in cookies)
        probes = [(offset, cookie) for offset, cookie in offsets if offset is not None]
        if not probes:
            return []
        try:
            pid = image.pid if image else 0
            link = self._uprobes.link(function, elf.fd, probes, pid=pid, tid=attachment.tid, **kind)
        except ProcessLookupError:
            return []
        except OSError as error:
            self._gaps.add("files could not be probed", f"{error.strerror}.", name=elf.path)
            return []
        for offset, _ in link.refused:
            cause = "the kernel refused to probe instructions, so some calls are missed"
            self._gaps.add(cause, "Please report this.", name=f"{elf.name}+{offset:#x}")
        return [link]
