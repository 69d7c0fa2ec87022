"""Unwind rules that are inferred from machine code, against those that a compiler wrote."""

import os

import numpy as np
import pytest

from bpfsee.arch.x86_64.code.code import Code
from bpfsee.arch.x86_64.code.frames import infer_rules
from bpfsee.binaries.elf import open_elf
from bpfsee.binaries.unwind import unwind_rows

SQLITE = "/usr/lib/x86_64-linux-gnu/libsqlite3.so.0"


def test_a_stripped_library_gets_its_compilers_rules_at_every_call():
    if not os.path.exists(SQLITE):
        pytest.skip("libsqlite3 is not installed")
    elf = open_elf(SQLITE)
    rows = unwind_rows(elf)
    elf.function_ranges = []  # as if it had no .eh_frame
    start, size = elf.section(".text")
    inferred = dict(infer_rules(elf, [(start, start + size)]))
    calls = [each.ip for each in Code(elf).between(start, start + size) if each.is_call_near]
    ours = np.array([inferred[address] for address in calls])
    theirs = rows["rule"][rows["start"].searchsorted(calls, "right") - 1]
    assert (ours == theirs).mean() > 0.99
    assert not ((ours != theirs) & (ours != 0) & (theirs != 0)).any()
