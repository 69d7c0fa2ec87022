"""Private copies of code, which a launched command runs in place of the files that it mapped.

A probe belongs to a file. One link on a copy serves all of a command's processes, and nobody else.
Each copy lies under its original's path in a file system of its own, which is mounted nowhere, so
/proc/PID/maps shows the usual name.
"""

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bpfsee.arch import registers
from bpfsee.binaries.modules import MappedCode, Module, Modules
from bpfsee.linux import unattached_mount
from bpfsee.processes import procfs
from bpfsee.processes.descriptor_limit import require_spare_descriptors
from bpfsee.processes.follower.messages import MOST_FILES, Remap
from bpfsee.processes.mappings import Mapping

_MOST_BYTES = 512 << 20  # in all copies together
_SPARE_BYTES = 64


@dataclass
class Remaps:
    """What the follower is to do, so that a process runs copies of some more of its files."""

    modules: list[Module] = field(default_factory=list)
    files: list[int] = field(default_factory=list)
    pieces: list[Remap] = field(default_factory=list)
    spare_code: int = 0


class Copies:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._files: dict[Module, int | None] = {}
        self._devices: set[int] = set()
        self._room = _MOST_BYTES
        self._cleanup = contextlib.ExitStack()

    def is_copy(self, mapping: Mapping) -> bool:
        return mapping.device in self._devices

    def file_of(self, module: Module) -> int | None:
        """Returns a descriptor of the module's copy, or None if that can't be made."""
        if module not in self._files:
            self._files[module] = None
            with contextlib.suppress(OSError):
                self._files[module] = self._copy(module)
        return self._files[module]

    def remaps_for(
        self,
        tid: int,
        wanted: Iterable[Module],
        code: Sequence[MappedCode],
        maps: Sequence[Mapping],
    ) -> Remaps:
        """Plans remaps for the wanted modules, except those that can't safely be replaced."""
        vdso = next((each for each in maps if each.path == "[vdso]"), None)
        if not (vdso and _vdso_has_room() and _can_make_calls(tid)):
            return Remaps()
        remaps = Remaps(spare_code=vdso.end - _SPARE_BYTES)
        by_start = {each.start: each for each in maps}
        for module in list(wanted)[:MOST_FILES]:
            parts = [by_start[each.start] for each in code if each.module is module]
            if all(_is_as_in_its_file(tid, each) for each in parts) and (
                fd := self.file_of(module)
            ):
                number = len(remaps.files)
                remaps.pieces += [Remap(m.start, m.end - m.start, number, m.offset) for m in parts]
                remaps.modules.append(module)
                remaps.files.append(fd)
        return remaps

    def close(self) -> None:
        self._cleanup.close()

    def _copy(self, module: Module) -> int | None:
        """Copies a file's pages of code, and leaves the rest a hole."""
        elf = module.elf
        spans = [
            (each.offset & -mmap.PAGESIZE, -(-(each.offset + each.filesz) & -mmap.PAGESIZE))
            for each in elf.segments
            if each.executable
        ]
        size = sum(end - start for start, end in spans)
        if size > self._room:
            return None
        self._room -= size
        require_spare_descriptors(share=0.75)
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, root := unattached_mount("tmpfs"))
            path = f"/proc/self/fd/{root}/{os.path.normpath('/' + elf.path)}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "xb", buffering=0) as copy:
                for start, end in spans:
                    os.pwrite(copy.fileno(), os.pread(elf.fd, end - start, start), start)
                os.fchmod(copy.fileno(), 0o555)
            self._cleanup.callback(os.close, fd := os.open(path, os.O_RDONLY))
            # Taking a mount apart takes milliseconds, which no stopped thread should wait for.
            self._cleanup.push(opened.pop_all())
        # The kernel refuses a probe that it can't handle only while the file is mapped somewhere.
        self._cleanup.enter_context(mmap.mmap(fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ))
        self._devices.add(os.fstat(fd).st_dev)
        self._modules.add_alias(fd, module)
        return fd


def _can_make_calls(tid: int) -> bool:
    """Whether remapping is safe. The program's own seccomp filter might forbid its calls."""
    status = procfs.read(tid, "status")
    return _own_filters() in status and registers.can_go_back(status)


@functools.cache
def _own_filters() -> bytes:
    return f"\nSeccomp_filters:\t{procfs.status(os.getpid(), 'Seccomp_filters')}\n".encode()


def _is_as_in_its_file(tid: int, mapping: Mapping) -> bool:
    """Whether no relocation, debugger or other tracer has changed any of the mapping's pages."""
    first, count = mapping.start // mmap.PAGESIZE, (mapping.end - mapping.start) // mmap.PAGESIZE
    with contextlib.suppress(OSError), open(f"/proc/{tid}/pagemap", "rb", buffering=0) as pages:
        # The top three bits of an entry are "present", "swapped" and "belongs to a file".
        tops = set(os.pread(pages.fileno(), 8 * count, 8 * first)[7::8])
        return mapping.perms == "r-xp" and all(top < 0x40 or top & 0x20 for top in tops)
    return False


@functools.cache
def _vdso_has_room() -> bool:
    """Whether the vDSO ends in unused bytes. Every 64-bit process has the same one as we do."""
    ends = [each.end for each in procfs.executable_mappings(os.getpid()) if each.path == "[vdso]"]
    return bool(ends) and not any(ctypes.string_at(ends[0] - 2 * _SPARE_BYTES, 2 * _SPARE_BYTES))
