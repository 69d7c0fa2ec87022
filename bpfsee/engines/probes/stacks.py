"""Gives bpf/stacks.h its tables, and turns the stacks that it records into named frames."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from bpfsee.binaries.address_space import Place
from bpfsee.binaries.generated import GeneratedCode
from bpfsee.binaries.modules import MappedCode, Module
from bpfsee.binaries.namer import NamedStack, Namer, WalkedStack, is_first_code
from bpfsee.binaries.runtimes import runtime_of
from bpfsee.binaries.stack_rules import stack_rules
from bpfsee.binaries.unwind import ROW
from bpfsee.engines.probes.kernel.program import Program
from bpfsee.engines.probes.kernel.range_trees import RangeTrees
from bpfsee.results.common import Result, Stack
from bpfsee.results.gaps import Gaps

RawStack = tuple[list[int], bool]  # frames, and whether they reach the thread's start

_ADDRESS_BITS = 32
# A frame with this bit is in generated code. Here, the bits above it say in which process.
_GENERATED_BIT = 63
_MOST_SINGLE_READS = 20_000  # past this, reading the whole table is quicker


class Stacks:
    """Without `unwinds`, addresses can be named but no stack can be walked."""

    def __init__(self, program: Program, gaps: Gaps, unwinds: bool) -> None:
        self._program, self._gaps, self._unwinds = program, gaps, unwinds
        self._trees = RangeTrees(program["nodes"])
        self._next_node = 1
        self._roots: dict[Module, int] = {}
        self._modules: dict[int, Module] = {}
        self._layout_sizes: dict[int, int] = {}
        self._layout_users: Counter[int] = Counter()
        self._recorded: dict[int, RawStack] = {}
        self._generated_by_layout: dict[int, GeneratedCode] = {}
        self._generated: list[GeneratedCode] = []  # of the processes that stacks came from
        self._number_generated = functools.cache(self._add_generated)
        self.namer = Namer()

    def new_layout(self, code: list[MappedCode], tid: int, old: int) -> int:
        """For the process of the thread `tid`, which has had the layout `old` so far."""
        ranges = {each.end: 0 for each in code}
        ranges |= {c.start: self.number_of(c.module) << _ADDRESS_BITS | c.vaddr for c in code}
        starts, values = np.array(sorted(ranges.items()), np.uint64).reshape(-1, 2).T
        layout = self._store(starts, values)
        self._layout_sizes[layout] = self._next_node - layout
        generated, runtime = self._generated_by_layout.get(old), runtime_of(code)
        if not generated or (generated.tid, generated.runtime) != (tid, runtime):
            generated = GeneratedCode(tid, runtime)
        self._generated_by_layout[layout] = generated
        return layout

    def change_layout(self, old: int, new: int) -> None:
        """Counts users, as a forked child shares its parent's. 0 stands for none."""
        self._layout_users[new] += 1
        self._layout_users[old] -= 1
        if old and self._layout_users[old] <= 0:
            del self._layout_users[old]
            self._trees.remove(old, self._layout_sizes.pop(old, 0))

    def locate(self, frame: int) -> tuple[Module, int] | None:
        """The module, and the address in it: one inside the instruction that was running."""
        module = self._modules.get(frame >> _ADDRESS_BITS)
        return (module, frame & ((1 << _ADDRESS_BITS) - 1)) if module else None

    def raw(self, key: int) -> RawStack:
        """Empty for the key 0, which means that the table was full."""
        if key not in self._recorded and (found := self._program["stacks"].get(key)) is not None:
            self._keep(key, found)
        return self._recorded.get(key, ([], False))

    def prepare(self, frames: Iterable[int]) -> None:
        """Looks many frames up at once, which makes naming them quick."""
        self.namer.prepare(filter(None, map(self._place, set(frames))))

    def frames_at(self, frame: int) -> Stack:
        place = self._place(frame)
        return self.namer.frames_at(place) if place else ()

    def walked(self, keys: Iterable[int]) -> dict[int, WalkedStack]:
        locate = functools.cache(self._place)  # stacks share most of their frames
        return {
            key: WalkedStack(list(filter(None, map(locate, frames))), is_whole)
            for key, (frames, is_whole) in self._raw_many(list(keys)).items()
        }

    def named(self, keys: Iterable[int]) -> dict[int, tuple[Stack, bool]]:
        """Each recorded stack, and whether it was cut short."""
        return dict(self.namer.name_all(self.walked(keys)))

    def name(self, frames: list[int], is_whole: bool) -> NamedStack:
        return self.namer.name(list(filter(None, map(self._place, frames))), is_whole)

    def add_gaps_to(self, result: Result) -> None:
        self.namer.add_gaps_to(result)

    def close(self) -> None:
        self.namer.close()

    def _raw_many(self, keys: list[int]) -> dict[int, RawStack]:
        missing = set(keys) - self._recorded.keys()
        if len(missing) > _MOST_SINGLE_READS:
            all_keys, found = self._program["stacks"].items()
            for index, key in enumerate(all_keys.tolist()):
                if key in missing:
                    self._keep(key, found[index])
        return {key: self.raw(key) for key in keys}

    def _keep(self, key: int, recorded: Any) -> None:
        frames = recorded["frames"][: recorded["depth"]].tolist()
        if code := self._generated_by_layout.get(int(recorded["layout"])):
            process = self._number_generated(code, int(recorded["pid"])) << _GENERATED_BIT + 1
            frames = [frame | process if frame >> _GENERATED_BIT else frame for frame in frames]
        outermost = self.locate(frames[-1]) if frames else None
        is_whole = recorded["whole"] or (outermost and is_first_code(outermost))
        self._recorded[key] = frames, bool(is_whole)

    def _add_generated(self, code: GeneratedCode, pid: int) -> int:
        """A forked child has its parent's layout, but a perf map of its own."""
        self._generated.append(code if pid == code.pid else code.of_child(pid))
        return len(self._generated) - 1

    def _place(self, frame: int) -> Place | None:
        if not frame >> _GENERATED_BIT:
            return self.locate(frame)
        return self._generated[frame >> _GENERATED_BIT + 1], frame % (1 << _GENERATED_BIT)

    def number_of(self, module: Module) -> int:
        """A frame names its module by the root of that module's unwind rules."""
        if module not in self._roots:
            rows = stack_rules(module.elf) if self._unwinds else np.zeros(0, ROW)
            root = self._roots[module] = self._store(rows["start"], rows["rule"])
            self._modules[root] = module
        return self._roots[module]

    def _store(self, starts: np.ndarray, values: np.ndarray) -> int:
        root = self._next_node
        try:
            self._next_node += self._trees.store(root, starts, values)
        except OSError:
            self._next_node += len(starts) + 1  # some of it may be there
            cause = "unwind tables did not fit in the kernel, so stacks are cut"
            self._gaps.add(cause, "Trace fewer programs at once.", incomplete=False)
        return root
