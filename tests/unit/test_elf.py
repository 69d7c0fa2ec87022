"""Reading ELF files, whole and damaged."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bpfsee.binaries import cache
from bpfsee.binaries.elf import ElfError, RelocationKind, open_elf
from bpfsee.binaries.files import open_regular
from bpfsee.binaries.symbols import Symbolizer
from bpfsee.binaries.unwind import unwind_rows
from bpfsee.processes.mappings import Mapping, parse_maps

LIBC = "/usr/lib/x86_64-linux-gnu/libc.so.6"
FACTS = ["soname", "needed", "interpreter", "build_id", "imports", "exports", "relocations"]


def readelf(*words):
    return subprocess.run(["readelf", "-W", *words], capture_output=True, text=True).stdout


def saved(path, content):
    path.write_bytes(content)
    return open_elf(str(path))


def test_libc_reads_as_readelf_has_it():
    libc = open_elf(LIBC)
    rows = re.findall(r": (\w+) +(\w+) (I?FUNC) .* \d+ (\w+)", readelf("--dyn-syms", LIBC))
    assert libc.exports == [
        (name, int(address, 16), int(size, 0), kind == "IFUNC")
        for address, size, kind, name in rows
    ]
    assert (libc.soname, libc.needed) == ("libc.so.6", ["ld-linux-x86-64.so.2"])
    assert f"Build ID: {libc.build_id}" in readelf("-n", LIBC)
    spans = re.findall(r"pc=(\w+)\.\.(\w+)", readelf("-wfN", LIBC))
    assert libc.function_ranges == sorted((int(a, 16), int(b, 16)) for a, b in spans)


def test_packed_relocations_read_like_plain_ones(build):
    def relatives(*flags):
        elf = open_elf(str(build("inlined.cpp", *flags)))
        names = {symbol.address: symbol.name for symbol in elf.symbols}
        found = [each for each in elf.relocations if each.kind == RelocationKind.RELATIVE]
        return sorted(names.get(each.addend, "") for each in found)

    assert "frame_dummy" in relatives()
    assert relatives("-Wl,-z,pack-relative-relocs") == relatives()


@pytest.mark.parametrize("path", [LIBC, "/usr/bin/true", "/usr/lib/x86_64-linux-gnu/libz.so.1"])
def test_section_headers_are_not_needed(tmp_path, path):
    content = bytearray(Path(path).read_bytes())
    content[40:48], content[60:64] = bytes(8), bytes(4)
    whole, bare = open_elf(path), saved(tmp_path / "bare", content)
    assert bare.section(".text") is None
    for fact in [*FACTS, "function_ranges"]:
        assert getattr(bare, fact) == getattr(whole, fact)


def test_a_file_may_be_deleted_or_shrink(tmp_path):
    path = tmp_path / "libc"
    deleted = saved(path, Path(LIBC).read_bytes())
    path.unlink()
    assert deleted.soname == "libc.so.6"
    shrunk = saved(path, Path(LIBC).read_bytes())
    os.truncate(path, 10)
    assert (shrunk.exports, len(unwind_rows(shrunk))) == ([], 0)


def test_what_is_no_elf_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "short").write_bytes(b"\x7fELF\x02\x01")
    for path in (tmp_path / "fifo", tmp_path / "short", tmp_path / "none", tmp_path, "/etc/passwd"):
        with pytest.raises(ElfError, match=str(path)):
            open_elf(str(path))


def test_renames_elsewhere_do_not_hide_a_containers_file(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "file").touch()
    root = os.open(tmp_path, os.O_PATH)
    script = "import os\nprint(flush=True)\nwhile 1: os.rename('b', 'c'); os.rename('c', 'b')"
    (tmp_path / "b").touch()
    words = [sys.executable, "-c", script]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE) as renamer:
        try:
            renamer.stdout.readline()
            for _ in range(3000):
                with open(open_regular("/a/.." * 10 + "/file", root)) as file:
                    assert file.read() == ""
        finally:
            renamer.kill()
            os.close(root)


def test_the_digest_follows_the_content_and_who_can_write_it(tmp_path):
    content = Path(LIBC).read_bytes()
    first, second = (saved(tmp_path / name, content) for name in "ab")
    assert first.digest == second.digest
    forged = saved(tmp_path / "c", content[:200_000] + b"forged" + content[200_006:])
    assert forged.build_id == first.build_id
    assert forged.digest != first.digest
    (tmp_path / "a").chmod(0o666)
    assert open_elf(first.path).digest != first.digest


@pytest.mark.parametrize("seed", range(int(os.environ.get("BPFSEE_FUZZ_RUNS", "40"))))
def test_damage_never_crashes(build, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(cache, "location", lambda: str(tmp_path / "cache"))
    rng = random.Random(seed)
    original = build("inlined.cpp")
    content = bytearray(original.read_bytes())
    size = len(content)
    low, high = rng.choice(
        [(16, 64), (64, 2000), (size - 2500, size), (0x2000, 0x3000), (64, size)]
    )
    for _ in range(rng.choice([2, 20, 200])):
        content[rng.randrange(low, high)] = rng.choice([0, 0xFF, 0x80, rng.randrange(256)])
    try:
        elf = saved(tmp_path / "damaged", content[: rng.choice([size, size, rng.randrange(size)])])
    except ElfError:
        return
    for fact in [*FACTS, "symbols", "function_ranges", "code_sections"]:
        getattr(elf, fact)
    starts = unwind_rows(elf)["start"].tolist()
    assert starts == sorted(set(starts))
    symbolizer = Symbolizer()
    for start, end in open_elf(str(original)).function_ranges:
        assert symbolizer.frames(elf, (start + end) // 2)[-1].module == "damaged"
    symbolizer.close()


def test_maps_with_awkward_names():
    text = (
        b"1000-2000 r-xp 00003000 fe:01 42          /a b/\xff\\012\r (deleted)\n"
        b"2000-3000 rw-p 00000000 00:00 0 \n"
    )
    assert parse_maps(text) == [
        Mapping(
            0x1000, 0x2000, "r-xp", 0x3000, os.makedev(254, 1), 42, "/a b/\udcff\n\r (deleted)"
        ),
        Mapping(0x2000, 0x3000, "rw-p", 0, 0, 0, ""),
    ]
