"""A wheel made from the sdist has everything, and works outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = {"bpfsee": "bpfsee", "bpf": "bpfsee/bpf", "shim": "bpfsee/shim"}
BUILT = ("__pycache__", "*.so", "bpfsee-*", ".build-*")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns(*BUILT))
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, copy)
    return copy


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    place = tmp_path_factory.mktemp("installed")
    command = [sys.executable, "-m", "build", "--no-isolation", "-o", place, source]
    built = subprocess.run(command, capture_output=True, text=True, cwd=place)
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next(place.glob("*.whl"))) as wheel:
        for entry in wheel.infolist():  # pip keeps each file's mode, but zipfile doesn't.
            os.chmod(wheel.extract(entry, place), entry.external_attr >> 16 & 0o777)
    return place


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_file_ships(folder, source, installed):
    files = [path.relative_to(source / folder) for path in (source / folder).rglob("*.*")]
    files = [file for file in files if "__pycache__" not in file.parts]
    assert files
    assert [file for file in files if not (installed / FOLDERS[folder] / file).exists()] == []


@pytest.mark.kernel
def test_installed_copy_passes_doctor(installed, bpfsee):
    elsewhere = {"cwd": "/", "env": {**os.environ, "PYTHONPATH": str(installed)}}
    ask = [sys.executable, "-c", "from bpfsee.sources import *; print(source_dir('bpf'))"]
    assert subprocess.check_output(ask, text=True, **elsewhere) == f"{installed}/bpfsee/bpf\n"
    ran = bpfsee("doctor", **elsewhere)
    assert ran.returncode == 0, ran.stdout
