"""Building what is under shim/."""

import shutil

import pytest

from bpfsee.native.build import ARTIFACTS, is_current
from bpfsee.native.paths import built_path
from bpfsee.sources import source_dir


@pytest.mark.parametrize("artifact", ARTIFACTS, ids=lambda artifact: artifact.name)
def test_a_changed_header_makes_a_build_stale(artifact, tmp_path):
    built = built_path(artifact)
    shim = shutil.copytree(source_dir("shim"), tmp_path / "shim")
    assert is_current(artifact, built, shim)
    with open(next(shim.rglob("*.h")), "a") as header:
        header.write("\n")
    assert not is_current(artifact, built, shim)
