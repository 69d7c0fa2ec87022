"""What another user's files, links and folders can't make root do."""

import ast
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from conftest import BPFSEE

from bpfsee.binaries import cache
from bpfsee.binaries.elf import ElfError, open_elf
from bpfsee.binaries.symbols import Symbolizer
from bpfsee.binaries.worker import run_isolated
from bpfsee.engines.probes.kernel import compiler
from bpfsee.errors import BpfseeError
from bpfsee.files.destination import open_destination

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="giving a file away needs root")
OTHER, NOBODY = 54321, 65534


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "location", lambda: str(tmp_path / "cache"))


@pytest.fixture
def home(public_dir):
    folder = Path(tempfile.mkdtemp(dir=public_dir))
    os.chown(folder, OTHER, OTHER)
    return folder


def plant(link, target):
    link.symlink_to(target)
    os.lchown(link, OTHER, OTHER)


@pytest.mark.kernel
def test_headers_in_the_current_folder_are_not_compiled(home, monkeypatch):
    (home / "linux").mkdir()
    (home / "linux/types.h").write_text("#error planted\n")
    monkeypatch.chdir(home)
    for name in ("chdir", "putenv"):  # Another thread of an API caller would notice either.
        real, caller = getattr(os, name), os.getpid()
        monkeypatch.setattr(os, name, partial(in_children_only, real, caller))
    built = compiler._compile_apart("int nothing(void *ctx) { return 0; }", [])
    monkeypatch.undo()
    assert list(ast.literal_eval(built.decode())[0]) == ["nothing"]


def in_children_only(function, parent, *arguments):
    assert os.getpid() != parent
    return function(*arguments)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("prefix", "said"),
    [
        (["setpriv", "--bounding-set=-all"], "root lacks CAP_SYS_ADMIN"),
        (["unshare", "-r"], "root of a user namespace"),
        (["prlimit", f"--as={60 << 20}"], "`ulimit -v` allows 60 MiB"),
        (["prlimit", f"--as={250 << 20}"], "`ulimit -v` allows 250 MiB"),
    ],
)
def test_what_keeps_root_from_tracing_is_named(prefix, said):
    command = [*prefix, *BPFSEE, "syscalls", "--engine", "probes", "--", "true"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (125, 1)
    assert said in ran.stderr


@pytest.mark.parametrize("name", ["report", "folder/precious", "device"])
def test_a_planted_link_is_refused(home, tmp_path, name):
    (tmp_path / "precious").write_text("kept")
    plant(home / "report", tmp_path / "precious")
    plant(home / "folder", tmp_path)
    plant(home / "device", "/dev/null")
    with pytest.raises(BpfseeError, match="another user's link"):
        open_destination(str(home / name))


def test_a_link_planted_during_the_run_is_refused(home, tmp_path):
    (tmp_path / "precious").write_text("kept")
    file = open_destination(str(home / "report"))
    file.write(b"first")
    (home / "report").unlink()
    plant(home / "report", tmp_path / "precious")
    for write in (file.write, file.append):
        with pytest.raises(OSError, match="another user's link"):
            write(b"second")
    assert (tmp_path / "precious").read_text() == "kept"


def test_links_within_a_users_folders_and_to_pipes_work(home):
    plant(home / "latest", "run-1")
    open_destination(str(home / "latest")).write(b"report")
    assert (home / "run-1").read_text() == "report"
    reader, writer = os.pipe()
    (home / "log").symlink_to(f"/proc/self/fd/{writer}")
    stream = open_destination(str(home / "log"))
    stream.write(b"report")
    assert os.read(reader, 100) == b"report"
    for fd in (reader, writer, stream.fd):
        os.close(fd)


def test_a_file_planted_in_a_shared_folder_does_not_get_the_report(tmp_path):
    tmp_path.chmod(0o1777)
    (tmp_path / "report").touch()
    os.chown(tmp_path / "report", OTHER, OTHER)
    open_destination(str(tmp_path / "report")).write(b"report")
    assert (tmp_path / "report").stat().st_uid == 0


def test_the_kernels_own_files_are_not_read():
    with pytest.raises(ElfError, match="not a regular file"):
        open_elf("/proc/self/status")


@pytest.mark.parametrize("refused", ["", "setgroups", "setgid"])
def test_a_strangers_file_is_parsed_without_root(home, monkeypatch, refused):
    if refused:
        monkeypatch.setattr(os, refused, Mock(side_effect=PermissionError))

    def rights(elf):
        text = run_isolated(Path("/proc/self/status").read_bytes, elf).decode()
        fields = dict(line.split(":\t", 1) for line in text.splitlines() if ":\t" in line)
        return int(fields["Uid"].split()[1]), int(fields["CapPrm"], 16), fields["NoNewPrivs"]

    own, program = open_elf("/bin/true"), shutil.copy("/bin/true", home)
    root = os.open(home, os.O_PATH)
    contained = open_elf("/true", root)
    os.close(root)
    assert rights(contained) == (NOBODY, 0, "1")
    assert contained.digest != own.digest == open_elf(program).digest
    os.chown(program, OTHER, OTHER)
    assert rights(open_elf(program)) == (OTHER, 0, "1")
    assert open_elf(program).digest != own.digest


@pytest.mark.parametrize("is_readable", [True, False])
def test_split_units_are_read_with_the_owners_rights(build, is_readable):
    program = build("inlined.cpp", "-gsplit-dwarf", "-O2", f"-DREADABLE={is_readable:d}")
    (unit,) = program.parent.glob("*.dwo")
    unit.chmod(0o600)
    for path in (program, unit) if is_readable else (program,):
        os.chown(path, OTHER, OTHER)
    elf, symbolizer = open_elf(str(program)), Symbolizer()
    (outer,) = (each for each in elf.symbols if "outer" in each.name and "cold" not in each.name)
    addresses = range(outer.address + 1, outer.address + outer.size)
    frames = [frame for at in addresses for frame in symbolizer.frames(elf, at)]
    assert any(frame.inlined for frame in frames) == is_readable
    assert len(symbolizer.gaps()) == (not is_readable)
