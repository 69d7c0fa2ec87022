"""Keeps the right uprobes linked: once for a file that only the target maps, else by process."""

import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.arch.x86_64.code.site import Site
from bpfsee.binaries.modules import Module
from bpfsee.engines.probes.following.images import Image
from bpfsee.engines.probes.kernel.clock import kernel_ns
from bpfsee.engines.probes.kernel.features import has_multi_links
from bpfsee.engines.probes.kernel.program import Program
from bpfsee.engines.probes.kernel.uprobes import Link, Uprobes
from bpfsee.processes import procfs
from bpfsee.processes.descriptor_limit import require_spare_descriptors
from bpfsee.results.gaps import Gaps

# Each hit runs through every link on its instruction, whichever process that is bound to.
MOST_LINKED_PROCESSES = 100
_OTHER_LINK_NS = 35
_MOST_CLOSING = 32
_YOUTH_NS = 100_000_000
_INDEX_MASK = 0xFFFF  # of a cookie: see bpf/sites.h
_INSTALL_NS = 3000  # for each probe, when a process maps its file

HookSite = tuple[int, int]  # an address, and the cookie that bpf/hold.h reads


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
    hooked_ns: int = 0  # when its first hooks were in
    linked_ns: int = 0  # when the last of all its links was
    has_failed: bool = False  # so figures are lower bounds
    hooks: set[HookSite] = field(default_factory=set)
    probes: set[Probe] = field(default_factory=set)
    last_wanted: Sequence[Probe] = ()
    hook_links: list[Link] = field(default_factory=list)
    probe_links: list[Link] = field(default_factory=list)


class Linker:
    def __init__(self, program: Program, uprobes: Uprobes, gaps: Gaps, share_all: bool) -> None:
        self._program, self._uprobes, self._gaps = program, uprobes, gaps
        self._share_all = share_all
        program["control"].share()["has_multi_links"] = has_multi_links()
        self._attachments: dict[int, dict[Module, _Attachment]] = {}  # by owner; 0 for shared
        self._thread_hooks: dict[int, list[_Attachment]] = {}  # by process
        self._indexes: dict[tuple[Module, Probe], int] = {}
        self._costs: list[int] = []
        self._sites: NDArray[Any] | None = None
        self._hits_before = np.zeros(0, np.int64)
        self._spent_ns = np.zeros(0, np.int64)
        self._generation = 0
        self._shared_mappings: list[mmap.mmap] = []

    def is_shared(self, module: Module) -> bool:
        return self._share_all or module.is_private_copy

    def has_own_links(self, image: Image) -> bool:
        return image.owner in self._attachments

    def linked_thread(self, image: Image) -> int:
        """The thread that its own links last as long as, or 0."""
        return next((each.tid for each in self._attachments.get(image.owner, {}).values()), 0)

    @property
    def owners(self) -> int:
        return len(self._attachments) - (0 in self._attachments)

    @property
    def modules(self) -> set[Module]:
        return set().union(*self._attachments.values())

    @property
    def is_full(self) -> bool:
        return self.owners >= MOST_LINKED_PROCESSES

    def has_room_for(self, image: Image) -> bool:
        """Links can be made far faster than the kernel takes them out, and making one slows every
        fork. So while processes come and go quickly, only those that stay are linked."""
        if self._share_all:
            return True
        is_young = kernel_ns() - image.began_ns < _YOUTH_NS
        return not self.is_full and self._uprobes.backlog <= (0 if is_young else _MOST_CLOSING)

    def hooks_from_start(self, module: Module, image: Image) -> set[HookSite]:
        for early in self._thread_hooks.get(image.pid, ()):
            if early.module is module and early.hooks:
                return early.hooks
        attachment = self._existing(module, image)
        return attachment.hooks if attachment and attachment.hooked_ns < image.began_ns else set()

    def was_linked_after_start(self, image: Image) -> bool:
        attachments = (self._existing(module, image) for module in image.modules)
        return any(each.linked_ns > image.began_ns for each in attachments if each)

    def hook(self, module: Module, image: Image, hooks: Iterable[HookSite]) -> bool:
        """True if any is new."""
        attachment = self._attachment(module, image) if hooks else None
        fresh = set(hooks) - attachment.hooks if attachment else ()
        if attachment and fresh:
            attachment.hooks |= fresh
            attachment.hook_links += self._link(attachment, "on_hook", fresh)
            attachment.hooked_ns = attachment.hooked_ns or kernel_ns()
            attachment.linked_ns = kernel_ns()
        return bool(fresh)

    def hook_thread(self, module: Module, image: Image, tid: int, hooks: list[HookSite]) -> None:
        """For an exec from a second thread, which ends the process's other links. These last until
        `drop_thread_hooks`."""
        attachment = _Attachment(module, image, tid, hooks=set(hooks))
        attachment.hook_links = self._link(attachment, "on_hook", hooks)
        self._thread_hooks.setdefault(image.pid, []).append(attachment)

    def has_thread_hooks(self, pid: int) -> bool:
        return pid in self._thread_hooks

    def drop_thread_hooks(self, pid: int) -> None:
        if pid in self._thread_hooks:
            self._unlink(self._thread_hooks.pop(pid))

    def probe(self, module: Module, image: Image, probes: Sequence[Probe]) -> bool:
        """True if any is new."""
        if not probes or (attachment := self._attachment(module, image)).last_wanted is probes:
            return False
        if has_fresh := self._add_probes(attachment, probes):
            attachment.linked_ns = kernel_ns()
        image.is_late |= attachment.has_failed
        return has_fresh

    def swap_probes(self, wanted: Callable[[Module], Sequence[Probe]]) -> None:
        """Replaces all probes at one stroke, so that no call is counted twice or not at all."""
        attachments = [each for each in self._all_attachments() if each.probes]
        old = [link for attachment in attachments for link in attachment.probe_links]
        if all(link.is_per_probe for link in old) and all(
            each.probes.issuperset(wanted(each.module)) for each in attachments
        ):
            old = [link for each in attachments for link in self._thin(each, wanted(each.module))]
        else:
            self._generation += 1
            for attachment in attachments:
                attachment.probes, attachment.probe_links = set(), []
                self._add_probes(attachment, wanted(attachment.module))
            self._program["control"].share()["generation"] = self._generation
        self._uprobes.unlink(self._dearest_first(old))

    def drop(self, owner: int) -> None:
        if owned := self._attachments.pop(owner, None):
            self._unlink(list(owned.values()))

    def drop_module(self, module: Module) -> None:
        owned = (each for each in self._attachments.values() if module in each)
        self._unlink([each.pop(module) for each in owned])

    def close(self) -> None:
        attachments = self._all_attachments()
        self._attachments.clear()
        while self._thread_hooks:
            attachments += self._thread_hooks.popitem()[1]
        self._unlink(attachments)
        while self._shared_mappings:
            self._shared_mappings.pop().close()

    def spent_ns(self) -> NDArray[np.int64]:
        """What each site's hits have cost so far."""
        if self._sites is not None:
            hits = self._sites["hits"][: len(self._costs)].astype(np.int64)
            costs = np.array(self._costs, np.int64) + _OTHER_LINK_NS * max(self.owners - 1, 0)
            before = slice(len(self._spent_ns))
            spent_ns = hits * costs
            spent_ns[before] += self._spent_ns - self._hits_before * costs[before]
            self._hits_before, self._spent_ns = hits, spent_ns
        return self._spent_ns

    def mapping_cost_ns(self, modules: Iterable[Module]) -> int:
        """What the kernel takes to put the shared probes into a process."""
        shared = filter(None, map(self._attachments.get(0, {}).get, modules))
        return _INSTALL_NS * sum(len(each.probes) + len(each.hooks) for each in shared)

    def index_of(self, module: Module, probe: Probe) -> int | None:
        return self._indexes.get((module, probe))

    def _all_attachments(self) -> list[_Attachment]:
        return [each for owned in self._attachments.values() for each in owned.values()]

    def _existing(self, module: Module, image: Image) -> _Attachment | None:
        return self._attachments.get(0 if self.is_shared(module) else image.owner, {}).get(module)

    def _unlink(self, attachments: list[_Attachment]) -> None:
        probes = self._dearest_first([link for each in attachments for link in each.probe_links])
        hooks = [link for each in attachments for link in each.hook_links]
        self._uprobes.unlink(probes + hooks)

    def _dearest_first(self, links: list[Link]) -> list[Link]:
        spent_ns = self.spent_ns()
        return sorted(links, key=lambda link: -int(spent_ns[_index_in(link)]))

    def _thin(self, attachment: _Attachment, probes: Sequence[Probe]) -> list[Link]:
        """Keeps only these, where each has its own link. Gives the other links."""
        kept = {self.index_of(attachment.module, probe) for probe in probes}
        links = attachment.probe_links
        attachment.probes, attachment.last_wanted = set(probes), probes
        attachment.probe_links = [link for link in links if _index_in(link) in kept]
        return [link for link in links if _index_in(link) not in kept]

    def _attachment(self, module: Module, image: Image) -> _Attachment:
        is_shared = self.is_shared(module)
        owned = self._attachments.setdefault(0 if is_shared else image.owner, {})
        if module not in owned:
            tid = 0 if is_shared else self.linked_thread(image) or _thread_to_link(image)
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
        numbered = ((probe, self._register(attachment.module, probe)) for probe in fresh)
        cookies = [(p.site.address, stamp | index) for p, index in numbered if index is not None]
        attachment.probe_links += self._link(attachment, "on_site", cookies)
        return bool(fresh)

    def _register(self, module: Module, probe: Probe) -> int | None:
        if self._sites is None:
            self._sites = self._program["sites"].share()
        if (module, probe) not in self._indexes:
            if len(self._costs) == len(self._sites):
                cause = f"probes were left out, as there are over {len(self._sites):,}"
                self._gaps.add(cause, "Choose fewer functions.", name=module.name)
                return None
            described = self._sites[["return_slot", "condition", "result", "role"]]
            padding = len(described["role"].dtype.names or ()) - len(probe.role)
            site, role = probe.site, probe.role + (0,) * padding
            described[len(self._costs)] = site.return_slot, site.condition, site.result, role
            self._indexes[module, probe] = len(self._costs)
            self._costs.append(probe.cost_ns)
        return self._indexes[module, probe]

    def _link(
        self,
        attachment: _Attachment,
        function: str,
        cookies: Iterable[HookSite],
    ) -> list[Link]:
        elf, image = attachment.module.elf, attachment.image
        offsets = ((elf.file_offset(address), cookie % 2**64) for address, cookie in cookies)
        probes = [(offset, cookie) for offset, cookie in offsets if offset is not None]
        if not probes:
            return []
        try:
            require_spare_descriptors()
            pid = image.pid if image else 0
            link = self._uprobes.link(
                function,
                elf.fd,
                probes,
                pid=pid,
                tid=attachment.tid,
                sleepable=function == "on_hook",
            )
        except ProcessLookupError:
            return []
        except OSError as error:
            self._gaps.add("files could not be probed", f"{error.strerror}.", name=elf.path)
            attachment.has_failed = True
            return []
        for offset, _ in link.refused:
            cause = "the kernel refused to probe instructions, so some calls are missed"
            self._gaps.add(cause, "Please report this.", name=f"{elf.name}+{offset:#x}")
        return link.parts()


def _thread_to_link(image: Image) -> int:
    return procfs.live_thread(image.pid) or image.pid


def _index_in(link: Link) -> int:
    return next(iter(link.descriptors.values())) & _INDEX_MASK
