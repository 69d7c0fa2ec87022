"""Builds what has changed in a copy of shim/, for AArch64. CC must name a cross compiler."""

import os
import sys
from pathlib import Path

os.uname = lambda real=os.uname(): os.uname_result((*real[:4], "aarch64"))  # noqa: B008

from bpfsee.native import build  # noqa: E402

shim, status = Path(sys.argv[1]), 0
for artifact in build.ARTIFACTS:
    try:
        if not build.is_current(artifact, shim / artifact.name, shim):
            build.build(artifact, shim / artifact.name, shim)
    except build.BuildError as error:
        print(f"{artifact.name}: {str(error)[:300]}", file=sys.stderr)
        status = 1
sys.exit(status)
