"""Builds what has changed in a copy of shim/, for AArch64. CC must name a cross compiler."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bpfsee.native import build

shim = Path(sys.argv[1])


def update(artifact: build.Artifact) -> None:
    if not build.is_current(artifact, shim / artifact.name, shim, "aarch64"):
        build.build(artifact, shim / artifact.name, shim, "aarch64")


try:
    with ThreadPoolExecutor() as pool:
        list(pool.map(update, build.ARTIFACTS))
except build.BuildError as error:
    sys.exit(str(error))
