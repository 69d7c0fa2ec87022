"""Frames, from every way of shipping debug information."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from bpfsee.binaries import cache, symbols, worker
from bpfsee.binaries.elf import open_elf
from bpfsee.binaries.names import demangle
from bpfsee.binaries.symbols import Symbolizer
from bpfsee.results.common import Frame

WHOLE = [("app::inner(int)", 12, True), ("app::middle(char)", 13, True)]
WHOLE += [("app::outer(long)", 16, False)]
NAME_ONLY = [("app::outer(long)", None, False)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "location", lambda: str(tmp_path / "cache"))


@pytest.fixture
def program(build, tmp_path):
    return shutil.copy(build("inlined.cpp"), tmp_path / "app")


def shell(program, script):
    subprocess.run(script, shell=True, check=True, cwd=program.parent)


def frames_of(program, elf=None, symbolizer=None):
    symbolizer = symbolizer or Symbolizer()
    address = int(subprocess.check_output([program]))
    frames = symbolizer.frames(elf or open_elf(str(program)), address)
    symbolizer.close()
    return frames


def summary(*arguments, **options):
    return [(f.function, f.line, f.inlined) for f in frames_of(*arguments, **options)]


@pytest.mark.parametrize("flags", ["-O0", "-O2", "-gdwarf-4", "-gz", "-gsplit-dwarf", "-flto"])
def test_inlined_frames(build, flags):
    program = build("inlined.cpp", flags)
    assert summary(program) == WHOLE
    for frame in frames_of(program):
        assert (frame.module, frame.module_path) == ("inlined", str(program))
        assert frame.file.endswith("/tests/workloads/inlined.cpp")


def test_without_an_address_index(program):
    shell(program, "objcopy -R .debug_aranges app")
    assert summary(program) == WHOLE


def test_stripped(program):
    shell(program, "strip -g app")
    assert summary(program) == NAME_ONLY
    shell(program, "strip -N _ZN3appL5outerEl app")
    address = int(subprocess.check_output([program]))
    assert frames_of(program) == (Frame(module="app", offset=address, module_path=str(program)),)


SPLIT = "objcopy --only-keep-debug app app.dbg && objcopy -S --add-gnu-debuglink=app.dbg app"


@pytest.mark.parametrize("flags", [(), ("-Wl,--build-id=none",)])
def test_a_linked_debug_file_must_be_the_right_one(build, tmp_path, flags):
    program = shutil.copy(build("inlined.cpp", *flags), tmp_path / "app")
    shell(program, SPLIT)
    assert summary(program) == WHOLE
    shutil.copy(build("inlined.cpp", "-O2", *flags), tmp_path / "app.dbg")
    assert summary(program) == [(None, None, False)]
    shell(program, "rm app.dbg && mkfifo app.dbg")
    assert summary(program) == [(None, None, False)]


def test_a_debug_file_in_a_containers_root(program, tmp_path):
    build_id = open_elf(str(program)).build_id
    folder = f"usr/lib/debug/.build-id/{build_id[:2]}"
    shell(program, f"{SPLIT} && mkdir -p {folder} && mv app.dbg moved")
    (tmp_path / folder / f"{build_id[2:]}.debug").symlink_to("/moved")
    root = os.open(tmp_path, os.O_PATH)
    elf = open_elf("/app", root)
    os.close(root)
    assert summary(program, elf) == WHOLE


@pytest.mark.skipif(not shutil.which("dwz"), reason="dwz is not installed")
def test_a_file_shared_by_dwz(program):
    shell(program, "cp app twin && dwz -m shared app twin")
    assert summary(program) == WHOLE
    shell(program, "rm shared && mkfifo shared")
    assert summary(program) == NAME_ONLY


@pytest.mark.skipif(not shutil.which("dwz"), reason="dwz is not installed")
def test_the_standard_form_of_a_shared_file_is_a_gap(program):
    shell(program, "cp app twin && dwz --dwarf-5 -m shared app twin")
    symbolizer = Symbolizer()
    assert summary(program, symbolizer=symbolizer) == NAME_ONLY
    assert "dwz" in symbolizer.gaps()[0].cause


def test_a_missing_split_unit_is_a_gap_until_it_is_back(build):
    program, symbolizer = build("inlined.cpp", "-gsplit-dwarf", "-O2"), Symbolizer()
    (unit,) = program.parent.glob("*.dwo")
    aside = unit.rename(unit.with_suffix(".aside"))
    os.mkfifo(unit)
    assert summary(program, symbolizer=symbolizer) == [("app::outer(long)", 12, False)]
    assert ".dwo" in symbolizer.gaps()[0].cause
    aside.replace(unit)
    assert summary(program) == WHOLE


def test_zstd_is_read_or_is_a_gap(program):
    shell(program, "objcopy --compress-debug-sections=zstd app")
    symbolizer = Symbolizer()
    found = summary(program, symbolizer=symbolizer), ["zstd" in g.cause for g in symbolizer.gaps()]
    assert found in [(WHOLE, []), (NAME_ONLY, [True])]


@pytest.mark.parametrize("is_apart", [False, True])
def test_code_that_the_linker_discarded_lends_no_lines(build, tmp_path, is_apart):
    """It is described as if at address 0, and so over the program's own if it is long."""
    unused = tmp_path / "unused.cpp"
    unused.write_text("void unused(volatile char *byte) {\n" + "*byte = 0;\n" * 3000 + "}\n")
    flags = [str(unused)] if is_apart else ["-include", str(unused)]
    program = build("inlined.cpp", "-ffunction-sections", "-Wl,--gc-sections", *flags)
    symbolizer = Symbolizer()
    expected = WHOLE if is_apart else [("app::inner(int)", None, True), *WHOLE[1:]]
    assert summary(program, symbolizer=symbolizer) == expected
    assert len(symbolizer.gaps()) == (not is_apart)


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a file away needs root")
def test_another_users_file(program):
    os.chown(program, 65534, 65534)
    assert summary(program) == WHOLE


@pytest.mark.parametrize("failure", [lambda: os.kill(os.getpid(), signal.SIGSEGV), signal.pause])
def test_a_parser_that_fails_costs_only_the_lines(program, monkeypatch, failure):
    monkeypatch.setattr(worker, "MAX_SECONDS", 1)
    symbolizer = Symbolizer()
    with monkeypatch.context() as patch:
        patch.setattr(symbols, "Dwarf", lambda _: failure())
        assert summary(program, symbolizer=symbolizer) == NAME_ONLY
    assert str(program) in symbolizer.gaps()[0].cause
    assert summary(program) == WHOLE


def test_a_file_rewritten_in_place_gets_no_wrong_names(build, program):
    elf, symbolizer = open_elf(str(program)), Symbolizer()
    shutil.copy(build("inlined.cpp", "-O2"), program)
    assert summary(program, elf, symbolizer) == [(None, None, False)]
    assert "rewritten" in symbolizer.gaps()[0].cause


def test_a_second_run_parses_nothing(program, monkeypatch):
    first = frames_of(program)
    monkeypatch.delattr(symbols, "Worker")
    assert frames_of(program) == first


def test_answers_are_saved_at_exit(program, tmp_path):
    script = f"""
from bpfsee.binaries import cache, elf, symbols
cache.location = lambda: {cache.location()!r}
symbolizer = symbols.Symbolizer()
symbolizer.frames(elf.open_elf({str(program)!r}), 1)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""
    assert list((tmp_path / "cache").glob("frames-*"))


def test_libc_goes_by_its_public_names():
    libc, symbolizer = open_elf("/usr/lib/x86_64-linux-gnu/libc.so.6"), Symbolizer()
    addresses = {symbol.name: symbol.address for symbol in libc.exports}
    for name in ["malloc", "free", "calloc", "strdup", "puts", "getpwnam", "__libc_start_main"]:
        assert symbolizer.frames(libc, addresses[name] + 1)[-1].function == name


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_Znwm", "operator new(unsigned long)"),
        (
            "_ZN4core3ptr23drop_in_place$LT$u8$GT$17h0123456789abcdefE",
            "core::ptr::drop_in_place<u8>",
        ),
        ("_RNvCs15kBYyAo9fc_7mycrate7example", "mycrate::example"),
        ("_Zbroken", "_Zbroken"),
        ("_Read", "_Read"),
        ("i", "i"),
    ],
)
def test_demangling(symbol, name):
    assert demangle(symbol) == name
