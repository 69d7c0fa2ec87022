"""The report of `bpfsee heap`."""

from collections.abc import Iterator, Sequence

from bpfsee.reporters import document as doc
from bpfsee.reporters.document import Cell, Column
from bpfsee.reporters.layouts.parts import count_cell, size_cell
from bpfsee.reporters.text import counted, duration, percent, size
from bpfsee.results.heap import Group, HeapResult, Holder
from bpfsee.results.leaks import LEAKED
from bpfsee.wording import bytes_in_blocks

REGIONS = {
    "heap": "heap in use",
    "free": "heap that is free but kept",
    "stack": "stacks",
    "anonymous": "other anonymous memory",
    "file": "files",
    "shared": "shared memory",
}
STATES = ("lost", "indirect", "possible", "reachable", "unknown", "free")


def layout(result: HeapResult, view: doc.View) -> Iterator[doc.Block]:
    yield _verdict(result)
    yield doc.Heading("Resident memory")
    yield doc.Table(
        [Column("REGION", numeric=False), Column("RESIDENT"), Column("SHARE")],
        [
            [
                Cell(REGIONS[region.kind]),
                size_cell(region.resident_bytes),
                Cell(percent(region.resident_bytes, result.resident_bytes), region.resident_bytes),
            ]
            for region in result.regions
            if region.resident_bytes
        ],
    )
    if result.allocator:
        yield from _totals(result)
    lost = [group for group in result.groups if group.state in LEAKED]
    yield from _groups("Lost: nothing points to these blocks", lost, view)
    yield from _holders(result.holders, view)
    others = [group for group in result.groups if group.state not in LEAKED]
    yield from _groups("Blocks in use", others, view)
    if result.pause_ns:
        yield doc.Paragraph(
            f"The longest pause of the process was {duration(result.pause_ns)}.", "dim"
        )


def _verdict(result: HeapResult) -> doc.Verdict:
    resident = f"{size(result.resident_bytes)} resident"
    if result.regions and result.resident_bytes:
        largest = max(result.regions, key=lambda region: region.resident_bytes)
        share = percent(largest.resident_bytes, result.resident_bytes)
        resident += f", {share} of it {REGIONS[largest.kind]}"
    totals = result.totals
    if not result.allocator:
        return doc.Verdict(f"{resident}; its blocks can't be listed", "warn")
    blocks = totals.lost.blocks + totals.indirect.blocks
    if blocks:
        lost = bytes_in_blocks(totals.lost.bytes + totals.indirect.bytes, blocks)
        more = "" if result.is_covered else ", and there may be more"
        return doc.Verdict(f"{resident}; lost {lost}{more}", "bad")
    if not result.is_covered:
        return doc.Verdict(f"{resident}; no verdict on lost blocks: {result.missing}", "warn")
    return doc.Verdict(f"{resident}; no block is lost", "good")


def _totals(result: HeapResult) -> Iterator[doc.Block]:
    yield doc.Heading(f"Heap of {result.allocator}, in {counted(result.arenas, 'arena')}")
    amounts = {state: getattr(result.totals, state) for state in STATES}
    yield doc.Table(
        [Column("STATE", numeric=False), Column("BYTES"), Column("BLOCKS")],
        [
            [Cell(state), count_cell(amount.bytes), count_cell(amount.blocks)]
            for state, amount in amounts.items()
            if amount.blocks
        ],
    )
    if result.trimmable_bytes is not None:
        yield doc.Paragraph(f"malloc_trim(0) would give back {size(result.trimmable_bytes)}.")


def _holders(holders: Sequence[Holder], view: doc.View) -> Iterator[doc.Block]:
    if not holders:
        return
    yield doc.Heading("What holds the reachable blocks")
    shown = view.first_stacks(
        sorted(holders, key=lambda each: -getattr(each, view.sort or "bytes"))
    )
    yield doc.Table(
        [Column("BYTES"), Column("BLOCKS"), Column("HOLDER", numeric=False)],
        [[size_cell(each.bytes), count_cell(each.blocks), Cell(each.name)] for each in shown],
    )
    yield doc.Hidden(len(holders) - len(shown), "holder")


def _groups(title: str, groups: Sequence[Group], view: doc.View) -> Iterator[doc.Block]:
    if not groups:
        return
    yield doc.Heading(title)
    shown = view.first_rows(sorted(groups, key=lambda each: -getattr(each, view.sort or "bytes")))
    texts = [Column(name, numeric=False) for name in ("STATE", "TYPE", "HOLDER", "BEGINS WITH")]
    yield doc.Table(
        [Column("BYTES"), Column("BLOCKS"), Column("EACH"), *texts],
        [
            [
                size_cell(group.bytes),
                count_cell(group.blocks),
                count_cell(group.size),
                *map(
                    Cell,
                    (
                        group.state,
                        group.type or "",
                        group.holder or "",
                        "".join(group.contents[:1]),
                    ),
                ),
            ]
            for group in shown
        ],
    )
    yield doc.Hidden(len(groups) - len(shown), "group")
