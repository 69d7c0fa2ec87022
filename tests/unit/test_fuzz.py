"""Seeded mutation of all that bpfsee parses itself. BPFSEE_FUZZ_RUNS=1000 makes a long run."""

import ctypes
import functools
import io
import json
import os
import random
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from bpfsee.analysis.leaks import suppression_files, suppressions
from bpfsee.arch.x86_64.code.planner import Planner
from bpfsee.binaries import cache, perf_map, worker
from bpfsee.binaries.eh_frame import list_fdes
from bpfsee.binaries.elf import ElfError, open_elf
from bpfsee.binaries.probe_plans import ProbePlans, Request
from bpfsee.binaries.stack_rules import stack_rules
from bpfsee.binaries.symbols import Symbolizer
from bpfsee.comparing import diff, report
from bpfsee.errors import BpfseeError
from bpfsee.faults import layout, log, summary
from bpfsee.faults.plan import FaultPlan, parse_cut, parse_failure
from bpfsee.faults.run_folder import RunFolder
from bpfsee.processes.mappings import parse_maps
from bpfsee.processes.selection import ProcessFilter
from bpfsee.reporters.document import View
from bpfsee.reporters.formats import render
from bpfsee.results.codec import decode
from bpfsee.results.common import Exit
from bpfsee.results.kinds import KINDS

SAVED = Path(__file__).parent / "results" / "saved"
SUPPRESSIONS = (
    b"# known\nleak:^load*$\n{\n name\n Memcheck:Leak\n match-leak-kinds: definite,possible\n"
    b" fun:malloc\n ...\n obj:/lib/*.so\n src:a.c:12\n fun:_ZN3app4loadEi\n}\n"
)
ODD_VALUES = [None, 0, -1, 1, 2**63, 2**70, 10**400, 0.5, "", "\x1b[2J\0", [], {}, True]

seeded = pytest.mark.parametrize("seed", range(int(os.environ.get("BPFSEE_FUZZ_RUNS", "8"))))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "location", lambda: str(tmp_path / "cache"))


def mutated(rng, content, start=0, size=None, counts=(1, 4, 30)):
    content = bytearray(content)
    for _ in range(rng.choice(counts)):
        at = start + rng.randrange(size or len(content))
        nudged = (content[at] + rng.randint(-9, 9)) % 256
        content[at] = rng.choice([0, 0xFF, nudged, nudged, rng.randrange(256), rng.choice(content)])
    return bytes(content)


@functools.cache
def true_instructions(path):
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    return {int(address, 16) for address in re.findall(r"^ +(\w+):\t", listing, re.MULTILINE)}


def place_of(elf, section):
    if section == "headers":
        start = int.from_bytes(os.pread(elf.fd, 8, 0x28), "little")
        return start, elf.status.st_size - start
    header = elf._section_named(section)
    return header.offset, header.size


@seeded
def test_damage_that_the_loader_ignores_never_misplaces_a_probe(build, tmp_path, seed):
    rng = random.Random(seed)
    bare = ("-fno-asynchronous-unwind-tables", "-g0") if seed % 2 else ()
    original = open_elf(str(build("extremes.c", *bare)))
    place = place_of(original, rng.choice([".symtab", ".symtab", ".eh_frame", "headers"]))
    content = mutated(rng, Path(original.path).read_bytes(), *place, counts=(10, 100, 300))
    (tmp_path / "damaged").write_bytes(content)
    elf = open_elf(str(tmp_path / "damaged"))
    plans = ProbePlans(elf)
    for symbol in elf.symbols:
        if plan := plans.plan(Request(symbol.address, 1)):
            sites = [plan.entry, *plan.exits, *(jump.site for jump in plan.jumps)]
            assert {site.address for site in sites} <= true_instructions(original.path)
    plans.close()


@seeded
def test_any_damage_is_planned_or_given_up(build, tmp_path, seed):
    rng = random.Random(seed)
    original = open_elf(str(build("extremes.c", "-shared", "-fPIC")))
    parts = [".text", ".plt", ".dynsym", ".dynamic", ".rela.dyn", ".eh_frame", "headers"]
    place = rng.choice([(24, 600), *(place_of(original, part) for part in parts)])
    (tmp_path / "damaged").write_bytes(mutated(rng, Path(original.path).read_bytes(), *place))
    try:
        elf = open_elf(str(tmp_path / "damaged"))
    except ElfError:
        return
    plans = ProbePlans(elf)
    plans.callback_returns()
    plans.linked_library(frozenset(["main", "act"]))
    for address in {at for each in plans.functions for at in each.addresses} | {
        symbol.address for symbol in elf.symbols
    }:
        plan = plans.plan(Request(address))
        assert plan is None or elf.file_offset(plan.entry.address) is not None
        assert plans.entries_to(address) and plans.handovers(address) is not None
    plans.close()
    starts = stack_rules(elf)["start"].tolist()
    assert starts == sorted(set(starts))


@seeded
def test_gos_table(build, tmp_path, seed):
    rng = random.Random(seed)
    original = open_elf(str(build("stacks_go.go", "-ldflags=-s")))
    start, size = place_of(original, rng.choice([".gopclntab", ".gopclntab", ".noptrdata"]))
    content, span = Path(original.path).read_bytes(), rng.choice([72, size])
    (tmp_path / "damaged").write_bytes(mutated(rng, content, start, span, (1, 30, 3000)))
    elf, symbolizer = open_elf(str(tmp_path / "damaged")), Symbolizer()
    starts = stack_rules(elf)["start"].tolist()
    assert starts == sorted(set(starts))
    text, size = elf.section(".text")
    addresses = [text + rng.randrange(size) for _ in range(200)]
    symbolizer.prepare(elf, addresses)
    assert all(symbolizer.frames(elf, address) for address in addresses)
    symbolizer.close()


@seeded
def test_perf_maps(seed):
    rng = random.Random(seed)
    names = [b"JS:*f /a b.js:1:2", b"py::f:/a.py", b"int A.f(int)", b"JS:" + b"a: " * 2000]
    text = b"".join(b"%x 20 %s\n" % (16 * at, name) for at, name in enumerate(names))
    for _ in range(100):
        found = perf_map.look_up(io.BytesIO(mutated(rng, text)), range(0, 90, 7), 40)
        assert all(address % 7 == 0 for address in found)
        assert all(len(each.frame.function) < 1100 for each in found.values())


def test_a_file_that_hangs_the_planner_is_given_up_once(build, monkeypatch):
    monkeypatch.setattr(worker, "MAX_SECONDS", 1)
    monkeypatch.setattr(Planner, "exported", lambda _: sum(iter(int, 1)))
    elf, notes = open_elf(str(build("extremes.c"))), []
    elf.note_damage = lambda: notes.append(elf)
    plans = ProbePlans(elf)
    assert (plans.functions, plans.plan(Request(elf.entry)), notes) == ([], None, [elf])


@seeded
def test_unwind_records(build, seed):
    rng = random.Random(seed)
    section = open_elf(str(build("inlined.cpp"))).section_data(".eh_frame")
    for _ in range(100):
        fdes = list_fdes(mutated(rng, section)[: rng.randrange(2 * len(section))], 0x2000)
        assert all(0 < fde.start < fde.end for fde in fdes)


@seeded
def test_names_in_maps(seed):
    rng = random.Random(seed)
    for _ in range(100):
        name = b"/" + bytes(rng.choices(b" \t\r\v\f\x1c\x85\xc2\xff:-/a\n", k=20))
        line = b"1000-2000 r-xp 00000000 fe:01 42   %s\n" % name.replace(b"\n", b"\\012")
        assert [os.fsencode(each.path) for each in parse_maps(line)] == [name]


@seeded
def test_suppressions_and_fault_rules(tmp_path, seed):
    rng = random.Random(seed)
    sites = decode((SAVED / "leaks.json").read_bytes()).sites
    for _ in range(30):
        (tmp_path / "rules").write_bytes(mutated(rng, SUPPRESSIONS, counts=(1, 2, 5)))
        with suppress(BpfseeError):
            loaded = suppression_files.load([str(tmp_path / "rules")])
            hits = suppressions.Suppressions(loaded).apply(sites)
            assert all(hit.blocks >= 0 for hit in hits)
        with suppress(BpfseeError):
            text = rng.choice([b"read:EIO:nth=12", b"malloc:rate=0.25", b"open:site=12ab:nth=1-9"])
            rules = parse_failure(os.fsdecode(mutated(rng, text, counts=(1, 2))))
            assert all(1 <= rule.first <= rule.last and 0 <= rule.rate <= 1 for rule in rules)
        with suppress(BpfseeError):
            assert parse_cut(os.fsdecode(mutated(rng, b"read:size=12:nth=3", 5, 13, (1,)))).size > 0


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places_in(value[key])


@seeded
@pytest.mark.parametrize("kind", KINDS)
def test_saved_results(kind, seed):
    rng = random.Random(seed)
    content = (SAVED / f"{kind}.json").read_bytes()
    for _ in range(10):
        document = json.loads(content)
        holder, key = rng.choice(list(places_in(document)))
        alike = [odd for odd in ODD_VALUES if type(odd) is type(holder[key])]
        holder[key] = rng.choice(alike * 5 + ODD_VALUES)
        with suppress(BpfseeError):
            result = decode(json.dumps(document).encode())
            assert b"\x1b" not in render(result)
            for format in set(KINDS[kind].formats) - {"leakcount"}:  # a line for each block
                render(result, format)
            report.render(diff.compare(decode(content), result, 1), "table", View(), None, False)


@seeded
def test_a_state_that_the_program_scribbles_on(seed):
    rng = random.Random(seed)
    plan = FaultPlan(rules=tuple(parse_failure("read:nth=2")), log="unused")
    with RunFolder() as folder:
        state = folder.new_state(plan, ProcessFilter())
        for name in ("totals", "counts", "rules", "starts", "stacks", "deaths", "sites"):
            field = getattr(layout.State, name)
            junk = mutated(rng, bytes(min(field.size, 2000)), counts=(5, 500))
            os.pwrite(state._fd, junk, field.offset)
        os.pwrite(state._fd, rng.randbytes(4000), ctypes.sizeof(layout.State))
        result = summary.summarize(plan, ProcessFilter(), state, Exit(signal=11))
        assert all(b"\x1b" not in render(result, format) for format in ("table", "json"))
        events = next(state.events(), [])[:100]
        assert all(log._line(event, state).encode().count(b"\n") == 1 for event in events)
        assert folder.survivors() == []
