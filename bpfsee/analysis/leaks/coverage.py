"""Which programs have blocks that no engine can see, and whose code ran."""

from bpfsee.analysis.leaks import allocators
from bpfsee.analysis.leaks.distribution import is_distribution_file
from bpfsee.analysis.leaks.records import Process
from bpfsee.binaries.modules import Module
from bpfsee.results.gaps import Gaps
from bpfsee.results.leaks import LeaksResult


class Coverage:
    def __init__(self, excuses_distribution: bool) -> None:
        self._excuses_distribution = excuses_distribution
        self._files: set[str] = set()
        self._reasons: dict[str, str] = {}  # by executable

    def notice(self, process: Process, is_reported: bool) -> bool:
        """Returns whether all the process's blocks can be seen."""
        self._files.update(module.elf.path for module in process.modules if not module.is_vdso)
        reason = _blind_spot(process.modules) if is_reported else None
        if reason:
            self._reasons[process.real_exe or process.exe] = reason
        return not reason

    def excuses_distribution(self) -> bool:
        """The distribution's programs are excused if the user's own code ran beside them."""
        # Those outside /usr first, since only the others need the package lists.
        paths = sorted(self._files, key=lambda path: path.startswith("/usr/"))
        return self._excuses_distribution and not all(map(is_distribution_file, paths))

    def add_gaps_to(self, result: LeaksResult) -> None:
        gaps = Gaps()
        for exe, reason in self._reasons.items():
            is_excused = self.excuses_distribution() and is_distribution_file(exe)
            cause = "the allocator of a program can't be traced"
            gaps.add(cause, reason, name=exe, incomplete=not is_excused)
        gaps.add_to(result)


def _blind_spot(modules: list[Module]) -> str | None:
    if any(map(allocators.is_sanitizer, modules)):
        return "A sanitizer has its own; use LeakSanitizer, or a plain build."
    if any(map(allocators.is_go_program, modules)):
        return "Go collects its own heap. Only blocks that its C code allocates are counted."
    for module in modules:
        if module.is_static_program and not allocators.has_allocator(module):
            if not module.function_names:
                return "It is static and stripped. Keep its symbols."
            if not module.has_c_library:
                return "It is static, and has no C library."
        if name := allocators.hidden_allocator(module):
            return f"{module.name} has {name} inside, and no symbols for it. Keep its symbols."
        if allocators.has_allocator(module):
            for name in allocators.unfollowed_functions(module, modules):
                return f"Blocks from {name} of {module.name} are not followed."
    return None
