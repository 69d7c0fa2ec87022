"""Finds a binary's debug information: in the target's root, in ours, or on a server."""

import os
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bpfsee.binaries.debuginfod import Debuginfod
from bpfsee.binaries.elf import Elf, ElfError, open_elf

DEBUG_FOLDER = "/usr/lib/debug"
_MAX_CHECKSUMMED_BYTES = 8 << 30


class DebugFiles(NamedTuple):
    main: Elf  # the binary itself, if it has no separate debug file
    shared: Elf | None  # what dwz moved out of several files
    has_dwarf: bool
    lacks_shared: bool = False
    has_go_table: bool = False


def find_debug_files(elf: Elf, server: Debuginfod) -> DebugFiles:
    local = elf if _has_dwarf(elf) else local_debug_file(elf)
    main = local or server.fetch(elf.build_id) or elf
    if _has_dwarf(main) and main.section(".debug_sup"):
        # From dwz --dwarf-5. libdw would look for the shared entries in the main file.
        return DebugFiles(main, None, has_dwarf=False, lacks_shared=True)
    link = main.section_data(".gnu_debugaltlink")
    if not link or not _has_dwarf(main):  # a stripped file may have kept its link
        return DebugFiles(main, None, _has_dwarf(main))
    name, _, raw_id = link.partition(b"\0")
    path = os.path.join(os.path.dirname(main.path), os.fsdecode(name))
    shared = _by_build_id(raw_id.hex(), elf.root) or _first(
        [path], elf.root, lambda found: found.build_id == raw_id.hex()
    )
    shared = shared or server.fetch(raw_id.hex())
    # Given no shared file, libdw would itself open whatever the link names.
    return DebugFiles(main, shared, shared is not None, lacks_shared=shared is None)


def local_debug_file(elf: Elf) -> Elf | None:
    return _by_build_id(elf.build_id, elf.root) or _by_link(elf)


def _has_dwarf(elf: Elf) -> bool:
    return bool(elf.section(".debug_info") or elf.section(".zdebug_info"))


def _by_build_id(build_id: str | None, root: int | None) -> Elf | None:
    if not build_id:
        return None
    path = f"{DEBUG_FOLDER}/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
    return _first([path], root, lambda found: found.build_id == build_id)


def _by_link(elf: Elf) -> Elf | None:
    link = elf.section_data(".gnu_debuglink")
    name = os.fsdecode(link.partition(b"\0")[0])
    if not name:
        return None

    def belongs(found: Elf) -> bool:
        if os.path.samestat(found.status, elf.status):
            return False
        if elf.build_id:
            return found.build_id == elf.build_id
        return _checksum(found) == int.from_bytes(link[-4:], "little")

    beside = os.path.dirname(os.path.abspath(elf.path))
    folders = (beside, f"{beside}/.debug", DEBUG_FOLDER + beside)
    return _first([os.path.join(folder, name) for folder in folders], elf.root, belongs)


def _first(paths: Iterable[str], root: int | None, belongs: Callable[[Elf], bool]) -> Elf | None:
    for path in paths:
        for place in dict.fromkeys([root, None]):
            try:
                if belongs(found := open_elf(path, place)):
                    return found
            except (ElfError, OSError):
                continue
    return None


def _checksum(elf: Elf) -> int:
    checksum = 0
    for offset in range(0, min(elf.status.st_size, _MAX_CHECKSUMMED_BYTES), 1 << 20):
        checksum = zlib.crc32(os.pread(elf.fd, 1 << 20, offset), checksum)
    return checksum
