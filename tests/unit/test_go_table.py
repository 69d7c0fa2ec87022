"""What Go's own table says, against the DWARF that the same build has."""

import random

from bpfsee.binaries.debug_files import DebugFiles
from bpfsee.binaries.dwarf import Dwarf
from bpfsee.binaries.elf import open_elf
from bpfsee.binaries.go_table import find_go_table


def test_functions_inlining_and_lines_agree(build):
    elf = open_elf(str(build("stacks_go.go", "-buildmode=pie")))
    table, dwarf = find_go_table(elf), Dwarf(DebugFiles(elf, None, True))
    rng = random.Random(1)
    # The table abbreviates what stands in brackets.
    chosen = rng.sample([s for s in elf.symbols if s.size > 100 and "[" not in s.name], 300)
    pairs = [
        (table.positions(address), dwarf.positions(address))
        for address in (each.address + rng.randrange(each.size // 2) for each in chosen)
    ]
    assert sum(len(ours) > 1 for ours, _ in pairs) > 10
    assert [ours for ours, _ in pairs] == [theirs for _, theirs in pairs]
