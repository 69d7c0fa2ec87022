"""Builds what has changed in a copy of shim/, for AArch64. CC must name a cross compiler."""

import sys
from pathlib import Path

from bpfsee.native import build

shim, status = Path(sys.argv[1]), 0
for artifact in build.ARTIFACTS:
    try:
        if not build.is_current(artifact, shim / artifact.name, shim, "aarch64"):
            build.build(artifact, shim / artifact.name, shim, "aarch64")
    except build.BuildError as error:
        print(f"{artifact.name}: {str(error)[:300]}", file=sys.stderr)
        status = 1
sys.exit(status)
