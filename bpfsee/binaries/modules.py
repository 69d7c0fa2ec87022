"""The files whose code the target has mapped."""

import ctypes
import errno
import functools
import os
from collections.abc import Callable, Hashable, Iterator, KeysView
from dataclasses import dataclass
from typing import NamedTuple

from bpfsee.binaries.elf import MAX_CODE_ADDRESS, Elf, ElfError
from bpfsee.binaries.files import open_regular
from bpfsee.binaries.probe_plans import ProbePlans
from bpfsee.linux import memfd_create
from bpfsee.processes import procfs
from bpfsee.processes.descriptor_limit import require_spare_descriptors
from bpfsee.processes.mappings import DELETED, Mapping
from bpfsee.results.gaps import Gaps

_PAGE = 4096
_VDSO = "[vdso]"
_MOST_MODULES = 10_000  # each takes two descriptors
_MOST_REMEMBERED_MAPPINGS = 50_000


@dataclass(eq=False)
class Module:
    """Its descriptor stays open, so its symbols outlive the process, dlclose and deletion."""

    number: int
    elf: Elf
    is_private_copy: bool = False

    @property
    def name(self) -> str:
        return self.elf.soname or self.elf.name

    @property
    def is_vdso(self) -> bool:
        return self.elf.path == _VDSO

    @functools.cached_property
    def plans(self) -> ProbePlans:
        return ProbePlans(self.elf)

    @functools.cached_property
    def is_static_program(self) -> bool:
        elf = self.elf
        return bool(elf.entry) and not (
            elf.interpreter or elf.needed or elf.soname or self.is_loader
        )

    @functools.cached_property
    def is_loader(self) -> bool:
        elf = self.elf
        stands_alone = not elf.interpreter and not elf.needed
        return stands_alone and any(each.name == "_dl_debug_state" for each in elf.exports)

    @functools.cached_property
    def has_c_library(self) -> bool:
        """musl's loader is its C library too."""
        could = self.is_loader or self.is_static_program or self.name.startswith("libc.")
        return could and bool(self.addresses_of("__libc_start_main"))

    def addresses_of(self, name: str) -> list[int]:
        """Of a function, exported or not, in all its versions."""
        return self._functions.get(name, [])

    @property
    def function_names(self) -> KeysView[str]:
        return self._functions.keys()

    @functools.cached_property
    def _functions(self) -> dict[str, list[int]]:
        functions: dict[str, list[int]] = {}
        for name, address, _, _ in dict.fromkeys([*self.elf.exports, *self.elf.symbols]):
            functions.setdefault(name, []).append(address)
        return functions

    def close(self) -> None:
        if "plans" in vars(self):
            self.plans.close()


class MappedCode(NamedTuple):
    module: Module
    start: int
    end: int
    vaddr: int  # of `start`, in the module's file


def _device_and_inode(fd: int) -> Hashable:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


class Modules:
    def __init__(self, gaps: Gaps, identify: Callable[[int], Hashable] | None = None) -> None:
        """Open files are one module if `identify` gives the same for them."""
        self._gaps, self._identify = gaps, identify or _device_and_inode
        self._by_file: dict[Hashable, Module] = {}
        self._by_mapping: dict[Hashable, Module | None] = {}
        self._all: list[Module] = []
        self.unreadable: set[str] = set()

    def __iter__(self) -> Iterator[Module]:
        return iter(self._all)

    def of_file(self, fd: int, path: str, root: int | None = None) -> Module:
        """Raises ElfError."""
        known = self._by_file.get(_device_and_inode(fd))  # spares reading it at each exec
        if known and not known.elf.was_rewritten():
            return known
        try:
            elf = Elf(fd, path, root)
        except ElfError:
            is_elf = os.pread(fd, 4, 0) == b"\x7fELF"  # else it is a script, or a JIT's code
            if is_elf and path not in self.unreadable:
                self.unreadable.add(path)
                cause = "files that bpfsee can't read as 64-bit ELF were not traced"
                self._gaps.add(cause, "`bpfsee syscalls` sees 32-bit programs.", name=path)
            raise
        key = self._identify(fd)
        module = self._by_file.get(key)
        if module is None or module.elf.was_rewritten():
            if len(self._all) >= _MOST_MODULES:
                raise OSError(errno.EMFILE, f"One trace takes {_MOST_MODULES:,} files at most")
            require_spare_descriptors()
            module = self._by_file[key] = Module(len(self._all) + 1, elf)
            self._all.append(module)
            cause = "files were not traced in full, as they are damaged or too large to analyse"
            elf.note_damage = functools.cache(
                lambda: self._gaps.add(cause, "`bpfsee syscalls` needs no files.", name=path)
            )
        return module

    def mapped_by(self, tid: int) -> list[MappedCode]:
        code = []
        root = procfs.root_identity(tid)
        for mapping in procfs.executable_mappings(tid):
            module = self._of_mapping(tid, root, mapping)
            for segment in module.elf.segments if module else ():
                first_page = segment.offset - segment.offset % _PAGE
                is_this = first_page <= mapping.offset < segment.offset + segment.filesz
                if module and segment.executable and is_this:
                    vaddr = segment.vaddr + mapping.offset - segment.offset
                    if 0 <= vaddr < MAX_CODE_ADDRESS - (mapping.end - mapping.start):
                        code.append(MappedCode(module, mapping.start, mapping.end, vaddr))
                    else:
                        module.elf.note_damage()
                    break
        return code

    @functools.cached_property
    def _vdso(self) -> Module | None:
        """It has no file, but every 64-bit process has the same one as we do."""
        for own in procfs.executable_mappings(os.getpid()):
            if own.path == _VDSO:
                with open(memfd_create("vdso"), "wb", buffering=0) as copy:
                    copy.write(ctypes.string_at(own.start, own.end - own.start))
                    return self.of_file(copy.fileno(), _VDSO)
        return None

    def _of_mapping(self, tid: int, root: Hashable, mapping: Mapping) -> Module | None:
        if not mapping.inode:
            return self._vdso if mapping.path == _VDSO and mapping.start >> 32 else None
        # On btrfs, /proc gives one device for all subvolumes, whose inode numbers overlap.
        key = (root, mapping.device, mapping.inode, mapping.path)
        if len(self._by_mapping) > _MOST_REMEMBERED_MAPPINGS:
            self._by_mapping.clear()
        module = self._by_mapping.get(key)
        if module is None or module.elf.was_rewritten():
            module = self._by_mapping[key] = self._open(tid, mapping)
        return module

    def _open(self, tid: int, mapping: Mapping) -> Module | None:
        """Through /proc: the path may mean another file here, or since an upgrade."""
        path, descriptors = procfs.as_seen_by(tid, mapping.path.removesuffix(DELETED)), []
        try:
            link = f"/proc/{tid}/map_files/{mapping.start:x}-{mapping.end:x}"
            descriptors.append(open_regular(link))
            descriptors.append(os.open(f"/proc/{tid}/root", os.O_PATH | os.O_DIRECTORY))
            return self.of_file(descriptors[0], path, descriptors[1])
        except (FileNotFoundError, ProcessLookupError, ElfError):
            pass  # it has just been unmapped, or `of_file` has made a gap of it
        except OSError as error:
            self._gaps.add("mapped files could not be opened", f"{error.strerror}.", name=path)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return None
